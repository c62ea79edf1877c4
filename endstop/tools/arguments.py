"""From the text that a model wrote as a call's arguments to a JSON object."""

from typing import Any

from pydantic_core import from_json

from endstop.tools.base import InvalidArgumentsError


def decode_arguments(text: str, schema: dict[str, Any]) -> dict[str, Any]:
    """The object that `text` means, or an `InvalidArgumentsError`. The result is finite, valid JSON data."""
    try:
        value = from_json(text.strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise InvalidArgumentsError(f"The arguments are not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InvalidArgumentsError("The arguments must be a JSON object.")
    return value
