"""What all of OpenAI's routes share: the form of an error, and how a body is read."""

import functools
import json
import logging
import re
import secrets
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..errors import OptimumExtError, is_out_of_memory
from ..io.json_types import Json, JsonObject
from . import validation
from .validation import MAX_QUOTED

logger = logging.getLogger(__name__)
BodyT = TypeVar("BodyT", bound="RequestBody")
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
FormPart = tuple[str, str | bytes]  # a name, with a text or a file's bytes
_MAX_VALUES = 50_000
_JSON_SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?")


class ApiError(OptimumExtError):
    """An error response in OpenAI's format."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Convert any error: to a 400 if the user can fix it, and otherwise to a 500 that reveals only its type."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, OptimumExtError):
            return cls(str(error))
        if is_out_of_memory(error):
            return cls("The server has too little memory for this request just now. Send smaller inputs.", status=503)
        return cls(f"The server failed with {type(error).__name__}.", status=500)

    @property
    def body(self) -> JsonObject:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body, self.status, headers)


def _list_dropped_fields(schema: dict[str, Any], body: "type[RequestBody]") -> None:
    """Add the fields that are accepted and dropped to a body's JSON schema."""
    dropped: dict[str, object] = {name: {} for name in body.ignored}
    dropped |= {name: {"enum": list(values)} for name, values in body.neutral.items()}
    schema["properties"] = {**dropped, **schema["properties"]}


class RequestBody(BaseModel):
    """A JSON object from a client. Null is as good as absent, and a field that is not listed is refused."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, json_schema_extra=_list_dropped_fields)
    ignored: ClassVar[tuple[str, ...]] = ()  # fields that are accepted and dropped, since they change no answer
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}  # fields that are dropped if they have these values

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_fields(cls, fields: Json) -> Json:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }

    @classmethod
    def parse(cls: type[BodyT], data: bytes) -> BodyT:
        """Validate a request's JSON, and raise an `ApiError` that names the first bad field."""
        if sum(map(data.count, (b",", b"[", b"{"))) > _MAX_VALUES:  # checking each would hold up every other client
            raise ApiError(f"The body is past the limit of {_MAX_VALUES:,} commas and brackets.")
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise cls._refusal(error) from None

    @classmethod
    def parse_form(cls: type[BodyT], parts: list[FormPart]) -> BodyT:
        """Do the same for a form. A list has a part for each item, named with or without `[]`."""
        fields: dict[str, Any] = {}
        for part_name, value in parts:
            name = part_name.removesuffix("[]")
            annotation = getattr(cls.model_fields.get(name), "annotation", None)
            if get_origin(annotation) is list:
                fields.setdefault(name, []).append(value)
            elif name in fields:
                raise ApiError(f"{name[:MAX_QUOTED]} is given twice.", name[:MAX_QUOTED])
            elif isinstance(value, str) and str not in (annotation, *get_args(annotation)):
                fields[name] = json.loads(value) if _JSON_SCALAR.fullmatch(value) else value
            else:
                fields[name] = value
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise cls._refusal(error) from None

    @classmethod
    def _refusal(cls, error: ValidationError) -> ApiError:
        problem = error.errors(include_input=False)[0]
        param = validation.field_of(problem)
        if problem["type"] == "extra_forbidden":
            allowed = " or ".join(map(json.dumps, cls.neutral.get(str(param), ())))
            exception = f", other than as {allowed}" if allowed else ""
            return ApiError(f"{param} is not supported{exception}.", param, code="unsupported_parameter")
        return ApiError(validation.sentence(problem), param)


class ModelRequest(RequestBody):
    model: str | None = None


class ImageUrl(RequestBody):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(RequestBody):
    ignored = ("cache_control",)
    type: Literal["image_url"]
    image_url: ImageUrl


class VideoUrl(RequestBody):
    url: str


class VideoPart(RequestBody):
    type: Literal["video_url"]
    video_url: VideoUrl


class TextPart(RequestBody):
    ignored = ("cache_control",)
    type: Literal["text"]
    text: str


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
ChatPart = Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]


def check_model(requested: str | None, served: list[str]) -> None:
    if requested is not None and requested not in served:
        message = f"There is no model {requested[:MAX_QUOTED]} here, only {', '.join(served)}."
        raise ApiError(message, "model", 404, "model_not_found")


@functools.cache
def log_once(message: str) -> None:
    """Say in the log, the first time, that something which requests hold is not used."""
    logger.warning(message)


def seeds(seed: int | None, count: int) -> list[int]:
    """Return a seed for each of a request's results. Rank 0 chooses them, so that all ranks sample alike."""
    first = secrets.randbits(63) if seed is None else seed
    return [(first + number) % 2**64 for number in range(count)]
