"""From what a caller gives as a run's input to the text and files that its model gets."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.files.content import Content, as_parts, joined
from endstop.files.file import File
from endstop.models.lenient import loads
from endstop.records.data import clean
from endstop.tools.arguments import fit
from endstop.tools.shape import Shape
from endstop.tools.values import as_data, lost_in_json


def untyped(input: object, *, takes_objects: bool) -> Content:
    """For an agent with no `input_schema`, or for one whose schema only its worker knows."""
    parts: list[str | File] = []
    for part in as_parts(input):
        if isinstance(part, str | File):
            parts.append(clean(part) if isinstance(part, str) else part)
        elif takes_objects and _is_object(part):
            parts.append(_as_json(part))
        else:
            fix = " For an object, give the agent an input_schema." if _is_object(part) else ""
            raise ConfigError(f"The input must be a string, a File or a list of those, not {type(part).__name__}.{fix}")
    return joined(parts)


def typed(input: object, shape: Shape[Any], agent: str) -> Content:
    parts = as_parts(input)
    values = [part for part in parts if not isinstance(part, File)]
    if len(values) > 1:
        raise ConfigError(f"The input of agent {agent!r} is one object that fits its input_schema, and any files.")
    text = validated(values[0] if values else {}, shape, agent)
    return joined([text, *(part for part in parts if isinstance(part, File))])


def validated(value: object, shape: Shape[Any], agent: str) -> str:
    """The JSON that the model is shown. `value` is an object, or JSON text."""
    try:
        # An instance has been through its validators, which may not bear a second time.
        if not (isinstance(value, BaseModel) and type(value) is shape.type):
            data = _decoded(value) if isinstance(value, str) else loads(_as_json(value))
            value = shape.load(fit(data, shape.exact_schema, shape.exact_schema, 0))
            return to_json(as_data(value)).decode()
        return _as_json(value)
    except Exception as error:  # A validator may raise anything.
        raise ConfigError(f"The input doesn't fit the input_schema of agent {agent!r}.\n{error}") from None


def _decoded(text: str) -> Any:
    if not text.lstrip().startswith("{"):
        raise ValueError("It must be an object, and this is plain text.")
    return loads(text)


def _is_object(value: object) -> bool:
    return isinstance(value, Mapping | BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def _as_json(value: object) -> str:
    if lost := lost_in_json(value, "input"):
        raise ConfigError(f"{lost}. The input is kept in the run's history, and is shown to the model.")
    return to_json(as_data(value)).decode()
