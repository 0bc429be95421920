"""The fields of a request for images."""

from typing import Annotated, Literal

from pydantic import Field

from ..protocol import ModelRequest, Seed

MAX_IMAGES = 10
MAX_STEPS = 200
MAX_SIDE = 2048
MAX_PROMPT = 4_000  # characters
Upload = Annotated[bytes, Field(min_length=1)]


class ImageRequest(ModelRequest):
    ignored = ("user",)
    neutral = {
        "size": ("auto",),
        "quality": ("auto", "standard"),
        "background": ("auto", "opaque"),
        "moderation": ("auto",),
        "response_format": ("b64_json",),
        "stream": (False,),
        "partial_images": (0,),
        "output_compression": (100,),
    }
    prompt: str = Field(max_length=MAX_PROMPT)
    n: int = Field(1, ge=1, le=MAX_IMAGES)
    size: str | None = Field(None, pattern="^[0-9]{1,9}x[0-9]{1,9}$")
    output_format: Literal["png", "jpeg", "webp"] = "png"
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: float | None = Field(None, ge=0, le=100)
    true_cfg_scale: float | None = Field(None, ge=0, le=100)
    seed: Seed | None = None

    @property
    def pipeline_kwargs(self) -> dict[str, str | float]:
        """The fields that go to the pipeline as they are."""
        names = {"prompt", "negative_prompt", "num_inference_steps", "guidance_scale", "true_cfg_scale", "strength"}
        return self.model_dump(include=names, exclude_none=True)


class ImageEditRequest(ImageRequest):
    neutral = {**ImageRequest.neutral, "input_fidelity": ("low",)}
    image: list[Upload]
    mask: Upload | None = None
    strength: float | None = Field(None, gt=0, le=1)
