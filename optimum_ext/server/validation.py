"""Say in one sentence why a field of a request was refused."""

import itertools
from collections.abc import Mapping
from typing import Any

MAX_QUOTED = 100  # characters of a client's own text in a message
_EXPECTED = {  # by pydantic's name for the problem
    "missing": "is required",
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "finite_number": "must be a finite number",
    "string_type": "must be a string",
    "bytes_type": "must be a file",
    "list_type": "must be a list",
    "dict_type": "must be a JSON object",
    "model_type": "must be a JSON object",
    "model_attributes_type": "must be a JSON object",
    "greater_than_equal": "must be at least {ge}",
    "less_than_equal": "must be at most {le}",
    "less_than": "must be below {lt}",
    "too_short": "must not be empty",
    "string_too_short": "must not be empty",
    "bytes_too_short": "must not be empty",
    "too_long": "may have at most {max_length} items",
    "string_too_long": "may have at most {max_length} characters",
    "string_pattern_mismatch": "must match the pattern {pattern}",
    "literal_error": "must be {expected}",
    "union_tag_not_found": "needs a type",
    "union_tag_invalid": "has the type {tag}, and must have one of {expected_tags}",
    "json_invalid": "is not valid JSON ({error})",
    "value_error": "{error}",
}


def field_of(problem: Mapping[str, Any]) -> str | None:
    """Return the path of the field that one of pydantic's errors is about."""
    names = [name for name, _ in itertools.groupby(map(str, problem["loc"]))]  # a part's type is named twice
    return ".".join(name for name in names if name != "[key]")[:MAX_QUOTED] or None


def sentence(problem: Mapping[str, Any]) -> str:
    details = {name: str(value).removesuffix(".0")[:MAX_QUOTED] for name, value in problem.get("ctx", {}).items()}
    expected = _EXPECTED.get(problem["type"], "is not valid").format(**details)
    return f"{field_of(problem) or 'The body'} {expected}."
