"""A Python type as a model fills it in: its JSON Schema, and validation with errors that a model can use."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import core_schema, from_json, to_json

from endstop.exceptions import ConfigError
from endstop.records.data import faults
from endstop.tools.base import InvalidArgumentsError, Pinned, UnstableError
from endstop.tools.descriptions import Describing, fields_of, with_own_text, without_text
from endstop.tools.values import as_data, essence, fields_as_given, first_difference, with_generated

T = TypeVar("T")


class Shape(Generic[T]):
    """Tool arguments are always an object, so any other type travels as the field `value` of one."""

    def __init__(self, type_: Any, owner: str) -> None:
        self.type, self._owner = without_text(type_), owner
        if isinstance(type_, dict):  # Pydantic would take it for one of its own core schemas.
            raise no_schema(owner, TypeError("it is a dict, and not a type"))
        try:
            self.adapter: TypeAdapter[T] = TypeAdapter(self.type)
            schema = with_own_text(type_, self.adapter.json_schema(schema_generator=Describing))
        except (PydanticUserError, NameError, TypeError) as error:
            raise no_schema(owner, error) from error
        self.wrapped, self.schema = _as_object(schema)
        # The same, but that it tells a `Decimal` from a union of a float and a string.
        self.exact_schema = self.schema
        if _has(self.adapter.core_schema, lambda part: part.get("type") == "decimal"):
            _, self.exact_schema = _as_object(self.adapter.json_schema(schema_generator=_MarkingDecimals))
        self.runs_code = _has(self.adapter.core_schema, _runs_code)
        # An `Iterable` is validated only as it is read, and can be read only once.
        self._is_lazy = _has(self.adapter.core_schema, lambda part: part.get("type") == "generator")

    def parses_itself(self, key: str) -> bool:
        """Whether a validator of the user's is given the field with this key before Pydantic has read it."""
        part: Any = self.adapter.core_schema
        definitions = {each["ref"]: each for each in part.get("definitions", ())}
        while part and "fields" not in part:
            if _comes_first(part):
                return True
            part = part.get("schema") or definitions.get(part.get("schema_ref"))
        return _has(fields_of(part or {}).get(key), _comes_first)

    def unwrap(self, arguments: dict[str, Any]) -> Any:
        if self.wrapped and "value" not in arguments:
            raise InvalidArgumentsError("value: Field required")
        return arguments["value"] if self.wrapped else arguments

    def load(self, data: Any) -> T:
        """Validate JSON data. It goes through JSON text, so that strict models take dates and the like."""
        try:
            if self._is_lazy:
                as_data(self.adapter.validate_json(to_json(data)))
            return self.adapter.validate_json(to_json(data))
        except ValidationError as error:
            raise InvalidArgumentsError(faults(error)) from error

    def pin(self, given: Any, *, keeps_unset: bool = False) -> Pinned:
        """Validate `given` once and for all. Whoever loads `stored` gets the same value, generated defaults included.

        With `keeps_unset`, which is for a call's arguments, the fields of models in it that were unset stay so.

        Raises:
            UnstableError: A validator makes up something new even for a field that has a value.
        """
        value = self.load(given)
        shown = as_data(value)
        if self._is_lazy:
            return Pinned(shown, given)
        candidates: list[Callable[[], Any]] = [
            lambda: self.adapter.dump_python(value, mode="json", by_alias=True, round_trip=True, warnings=False),
            lambda: shown,
            # For a validator that changes a value again each time, such as from euros to cents.
            lambda: with_generated(given, value, self.load(given)),
        ]
        if keeps_unset and (sparse := fields_as_given(value)) != shown:
            as_written = candidates[-1]
            candidates[:0] = [lambda: sparse, lambda: _filled(as_written(), sparse), as_written]
        wanted = essence(value)
        for candidate in candidates:
            with suppress(Exception):  # A serialiser or a validator may raise anything.
                stored = from_json(to_json(candidate(), inf_nan_mode="null"))
                if essence(self.load(stored)) == wanted:
                    return Pinned(shown, stored)
        place = first_difference(shown, as_data(self.load(given))) or "the value"
        fix = "Generate it with a default_factory, or have the validator keep a value that is already there."
        raise UnstableError(f"{self._owner} gives another value for {place} each time it is validated. {fix}")


class _MarkingDecimals(Describing):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> dict[str, Any]:
        return {"anyOf": [{"type": "number"}, {"type": "string", "format": "decimal"}]}


def _filled(given: Any, more: Any) -> Any:
    """`given`, with the fields that only `more` has, at any depth."""
    if isinstance(given, dict) and isinstance(more, dict):
        return more | {key: _filled(item, more.get(key)) for key, item in given.items()}
    if isinstance(given, list) and isinstance(more, list) and len(given) == len(more):
        return list(map(_filled, given, more))
    return given


def _as_object(schema: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether it had to be wrapped, and the schema of an object."""
    shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
    if "$ref" in schema:  # A recursive model; providers want the object itself at the top.
        itself = shared["$defs"][schema.pop("$ref").rpartition("/")[2]]
        schema = itself | schema
    if wrapped := "properties" not in schema:
        schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
    return wrapped, schema | shared


def no_schema(owner: str, error: Exception) -> ConfigError:
    cause = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
    return ConfigError(
        f"{owner} has no JSON schema ({cause}). Use a Pydantic model, a dataclass, a TypedDict or JSON types."
    )


def _runs_code(part: dict[str, Any]) -> bool:
    """Whether validating may call a Python function: a validator, a default's factory or an initialiser."""
    hooks = ("function", "default_factory", "post_init", "custom_init", "missing")
    return any(map(part.get, hooks)) or callable(part.get("discriminator"))


def _comes_first(part: dict[str, Any]) -> bool:
    return part.get("type") in ("function-before", "function-wrap", "function-plain")


def _has(schema: Any, is_wanted: Callable[[dict[str, Any]], bool]) -> bool:
    """Whether any part of a core schema is wanted."""
    if isinstance(schema, dict):
        return is_wanted(schema) or _has([*schema.values()], is_wanted)
    return isinstance(schema, list | tuple) and any(_has(part, is_wanted) for part in schema)
