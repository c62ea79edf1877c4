"""Text in `Annotated`, as a description in a JSON Schema.

Pydantic passes over `Annotated[str, "text"]` and `Doc("text")`, though people write them for the model to read. Nothing
of them is left in a class's core schema, so each class's hints are read again and laid beside its JSON Schema.
"""

import inspect
import types
import typing
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic.json_schema import GenerateJsonSchema, JsonRef
from pydantic_core import core_schema

Schema = dict[str, Any]


class Describing(GenerateJsonSchema):
    """Describes the fields of each class by their hints. A field that has a description already keeps it."""

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        made = super().model_schema(schema)
        if schema.get("root_model"):
            return _described(_hints(schema["cls"])["root"], made, self._definition)
        return self._with_fields_described(schema, made)

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> Schema:
        return self._with_fields_described(schema, super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> Schema:
        return self._with_fields_described(schema, super().typed_dict_schema(schema))

    def named_tuple_schema(self, schema: core_schema.NamedTupleSchema) -> Schema:
        hints = _hints(schema["cls"])
        as_tuple = types.GenericAlias(tuple, tuple(hints.get(field["name"]) for field in schema["fields"]))
        return _described(as_tuple, super().named_tuple_schema(schema), self._definition)

    def _with_fields_described(self, schema: Mapping[str, Any], made: Schema) -> Schema:
        hints, properties = _hints(schema.get("cls")), made.get("properties", {})
        for key, (name, _) in fields_of(schema).items():
            if key in properties and name in hints:
                properties[key] = _described(hints[name], properties[key], self._definition)
        return made

    def _definition(self, reference: str) -> Schema | None:
        with suppress(KeyError):  # It is recursive, and is still being made.
            return self.get_schema_from_definitions(JsonRef(reference))
        return None


def with_own_text(hint: Any, schema: Schema) -> Schema:
    """The finished schema of a type, with the texts that are in no class. They go before a class's docstring."""
    definitions = schema.get("$defs", {})
    made = _described(hint, schema, lambda reference: definitions.get(reference.rpartition("/")[2]))
    if (text := _unwrapped(hint)[1]) and text != made["description"]:
        return made | {"description": f"{text}\n\n{made['description']}"}
    return made


def without_text(hint: Any) -> Any:
    """The type itself, if all that `Annotated` adds to it is text."""
    is_only_described = typing.get_origin(hint) is Annotated and all(map(_text_of, hint.__metadata__))
    return hint.__origin__ if is_only_described else hint


def fields_of(schema: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """The name and the core schema of each field of a class, by the key that the field has in JSON."""
    while "schema" in schema:
        schema = schema["schema"]
    fields = schema.get("fields", {})
    named = fields.items() if isinstance(fields, dict) else [(field["name"], field) for field in fields]
    return {_key(name, field.get("validation_alias")): (name, field) for name, field in named}


def _key(name: str, alias: str | list[Any] | None) -> str:
    if isinstance(alias, list):
        return next((path[0] for path in alias if isinstance(path, list) and len(path) == 1), name)
    return alias or name


def _hints(cls: Any) -> dict[str, Any]:
    if fields := getattr(cls, "__pydantic_fields__", None):
        return {name: field.rebuild_annotation() for name, field in fields.items()}
    with suppress(NameError, TypeError):  # Only the function in which the class was made could resolve its hints.
        return typing.get_type_hints(cls, include_extras=True)
    return {}


def _described(
    hint: Any, schema: Schema, definition: Callable[[str], Schema | None], entered: Collection[str] = ()
) -> Schema:
    """`schema` with the texts of `hint`, and of the hints inside it. A class's fields are left to `Describing`."""
    (hint, text), schema = _unwrapped(hint), dict(schema)
    arguments = [each for each in typing.get_args(hint) if each is not ...]

    def each_described(hints: list[Any], schemas: list[Any]) -> list[Any]:
        pairs = zip(hints, schemas, strict=False)
        return [_described(*pair, definition, entered) for pair in pairs] + schemas[len(hints) :]

    if reference := schema.get("$ref"):
        # An alias has a definition of its own, as a class has.
        if arguments and reference not in entered and (target := definition(reference)):
            target |= _described(hint, target, definition, [*entered, reference])
    elif typing.get_origin(hint) in (typing.Union, types.UnionType):
        members = [each for each in arguments if each is not type(None)]
        options = schema.get("anyOf", [])
        if len(members) == 1:  # An optional value, whose text is that of the whole.
            members[0], inner_text = _unwrapped(members[0])
            text = text or inner_text
        if len(members) == sum(option != {"type": "null"} for option in options):
            schema["anyOf"] = each_described(members, options)
        else:  # Pydantic has merged or regrouped the members, so no option can be told to be one of them.
            text = text or "\n".join(filter(None, (_unwrapped(each)[1] for each in members)))
    elif "prefixItems" in schema:
        schema["prefixItems"] = each_described(arguments, schema["prefixItems"])
    elif arguments:
        for key in schema.keys() & {"items", "additionalProperties"}:
            if isinstance(schema[key], dict):  # It may be True, which allows anything.
                schema[key] = _described(arguments[-1], schema[key], definition, entered)
    return {"description": text} | schema if text else schema


def _unwrapped(hint: Any) -> tuple[Any, str]:
    """The type inside any annotations, qualifiers and aliases, and the outermost text among them."""
    text = ""
    while True:
        origin = typing.get_origin(hint)
        if origin is Annotated:
            text = text or next(filter(None, map(_text_of, reversed(hint.__metadata__))), "")
            hint = hint.__origin__
        elif getattr(origin, "_name", "") in ("Required", "NotRequired", "ReadOnly", "Final"):
            [hint] = typing.get_args(hint)
        elif type(hint).__name__ == "TypeAliasType":
            hint = hint.__value__
        elif isinstance(hint, typing.NewType):
            hint = hint.__supertype__
        else:
            return hint, text


def _text_of(annotation: object) -> str:
    """Several packages have a `Doc`. A subclass of `str`, such as an enum's member, is some other library's marker."""
    text = getattr(annotation, "documentation", None) if type(annotation).__name__ == "Doc" else annotation
    return inspect.cleandoc(text).strip() if type(text) is str else ""
