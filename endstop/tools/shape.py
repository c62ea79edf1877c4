"""A Python type as a model fills it in: its JSON Schema, and validation with errors that a model can use."""

from typing import Any, Generic, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.records.data import faults
from endstop.tools.base import InvalidArgumentsError

T = TypeVar("T")


class Shape(Generic[T]):
    """Tool arguments are always an object, so any other type travels as the field `value` of one."""

    def __init__(self, type_: Any, owner: str) -> None:
        if isinstance(type_, dict):  # Pydantic would take it for one of its own core schemas.
            raise no_schema(owner, TypeError("it is a dict, and not a type"))
        try:
            self.adapter: TypeAdapter[T] = TypeAdapter(type_)
            schema = self.adapter.json_schema()
        except (PydanticUserError, NameError, TypeError) as error:
            raise no_schema(owner, error) from error
        shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        if "$ref" in schema:  # A recursive model; providers want the object itself at the top.
            schema = shared["$defs"][schema["$ref"].rpartition("/")[2]]
        self.wrapped = "properties" not in schema
        if self.wrapped:
            schema = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
        self.schema: dict[str, Any] = schema | shared
        self.runs_code = _runs_code(self.adapter.core_schema)

    def unwrap(self, arguments: dict[str, Any]) -> Any:
        if self.wrapped and "value" not in arguments:
            raise InvalidArgumentsError("value: Field required")
        return arguments["value"] if self.wrapped else arguments

    def load(self, data: Any) -> T:
        """Validate JSON data. It goes through JSON text, so that strict models take dates and the like."""
        try:
            return self.adapter.validate_json(to_json(data))
        except ValidationError as error:
            raise InvalidArgumentsError(faults(error)) from error


def no_schema(owner: str, error: Exception) -> ConfigError:
    cause = str(error).partition("\n")[0].partition(". Set `arbitrary")[0]
    return ConfigError(
        f"{owner} has no JSON schema ({cause}). Use a Pydantic model, a dataclass, a TypedDict or JSON types."
    )


def _runs_code(schema: Any) -> bool:
    """Whether validating may call a Python function: a validator, a default's factory or an initialiser."""
    if isinstance(schema, list | tuple):
        return any(map(_runs_code, schema))
    if not isinstance(schema, dict):
        return False
    hooks = ("function", "default_factory", "post_init", "custom_init", "missing")
    return any(map(schema.get, hooks)) or callable(schema.get("discriminator")) or _runs_code([*schema.values()])
