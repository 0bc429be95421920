"""Read a body of `multipart/form-data`, in memory."""

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from .protocol import ApiError, FormPart

CONTENT_TYPE = "multipart/form-data"
_MAX_PARTS = 1000


def parts_of(body: bytes, content_type: str) -> list[FormPart]:
    """Return each part's name, with its text or its file's bytes."""
    kind, options = parse_options_header(content_type)
    if kind.decode("latin-1").lower() != CONTENT_TYPE or not options.get(b"boundary"):
        raise ApiError(f"The body must be {CONTENT_TYPE}, with each image as a file.")
    parts: list[FormPart] = []
    has_ended = False

    def add(name: bytes | None, value: str | bytes) -> None:
        if len(parts) == _MAX_PARTS:
            raise ApiError(f"The body is past the limit of {_MAX_PARTS:,} parts.")
        parts.append(((name or b"").decode(), value))

    def add_field(field: Field) -> None:
        add(field.field_name, (field.value or b"").decode())

    def add_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    def end() -> None:
        nonlocal has_ended
        has_ended = True

    try:
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser(CONTENT_TYPE, add_field, add_file, end, options[b"boundary"], config=in_memory)
        parser.write(body)
        parser.finalize()
    except (FormParserError, UnicodeDecodeError) as error:
        raise ApiError(f"The body is not valid {CONTENT_TYPE}, with its texts in UTF-8.") from error
    if not has_ended:
        raise ApiError("The body ends before its last boundary.")
    return parts
