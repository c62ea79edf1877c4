"""From the text that a model wrote as a call's arguments to a JSON object.

A repair is made only where the schema leaves one reading. The rest is left for validation to explain.
"""

from contextlib import suppress
from decimal import Decimal
from typing import Any

from endstop.models.lenient import DEEPEST, TOO_DEEP, Written, loads, unfenced
from endstop.tools.base import InvalidArgumentsError

Schema = dict[str, Any]

WRAPPERS = {"arguments", "args", "parameters", "properties", "input"}
TYPES: dict[type, set[str]] = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


def decode_arguments(text: str, schema: Schema) -> dict[str, Any]:
    """The object that `text` means, or an `InvalidArgumentsError`. The result is finite, valid JSON data."""
    value: Any = text
    try:
        for _ in range(3):  # Some servers encode what is already JSON, and a gateway may do it again.
            if isinstance(value, str):
                value = loads(unfenced(value) or "{}")
        if value is None or (value == [] and not schema.get("properties")):
            return {}
        if isinstance(value, dict):
            arguments: dict[str, Any] = fit(unwrapped(value, schema), schema, schema, 0)
            return arguments
    except ValueError as error:
        raise InvalidArgumentsError(f"The arguments are not valid JSON: {error}") from error
    raise InvalidArgumentsError("The arguments must be a JSON object.")


def unwrapped(value: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """The arguments inside `{"name": ..., "arguments": {...}}`, if only they can be the tool's."""
    declared, wrappers = schema.get("properties"), value.keys() & WRAPPERS
    if not isinstance(declared, dict) or len(wrappers) != 1 or schema.get("additionalProperties"):
        return value
    inner = value[wrapper := wrappers.pop()]
    if wrapper in declared or value.keys() - {wrapper} - ({"name", "type"} - declared.keys()):
        return value
    return inner if isinstance(inner, dict) and inner and inner.keys() <= declared.keys() else value


def fit(value: Any, schema: Any, root: Schema, depth: int) -> Any:
    """`value` with strings decoded where no string is allowed, and without nulls that mean "not given"."""
    if depth > DEEPEST:
        raise ValueError(TOO_DEEP)
    options = alternatives(schema, root)
    if isinstance(value, str) and not accepting(value, options):
        with suppress(ValueError):
            if accepting(decoded := loads(unfenced(value)), options):
                value = decoded
    if isinstance(value, Written):
        return exactly(value, options)
    fitting = accepting(value, options)
    only = fitting[0] if len(fitting) == 1 else {}
    if isinstance(value, list):
        items = {} if "prefixItems" in only else only.get("items")
        return [fit(item, items, root, depth + 1) for item in value]
    if isinstance(value, dict):
        declared = only["properties"] if isinstance(only.get("properties"), dict) else {}
        required = only["required"] if isinstance(only.get("required"), list) else []
        others = {} if "patternProperties" in only else only.get("additionalProperties")
        return {
            key: fit(item, declared.get(key, others), root, depth + 1)
            for key, item in value.items()
            if item is not None or key in required or accepting(None, alternatives(declared.get(key), root))
        }
    return value


def exactly(number: Written, options: list[Schema]) -> Any:
    """Validation would take a `Decimal` or an integer through a float, and so change its digits."""
    kinds = {option["type"]: option for option in options if isinstance(option.get("type"), str)}
    exact = Decimal(number.text)
    if kinds.get("string", {}).get("format") == "decimal":
        return number.text
    if "integer" in kinds and "number" not in kinds:
        return int(exact) if exact == exact.to_integral_value() else number.text
    return float(number)


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The plain schemas that `schema` offers, through references and unions. `{}` allows anything."""
    found: list[Schema] = []
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict):
            found.append({})
        elif id(schema) not in seen:
            seen.add(id(schema))
            if isinstance(reference := schema.get("$ref"), str):
                pending.append(referent(reference, root))
            elif "type" not in schema and isinstance(union := schema.get("anyOf") or schema.get("oneOf"), list):
                pending.extend(union)
            else:
                found.append(schema)
    return found


def referent(reference: str, root: Schema) -> Any:
    start, *path = reference.split("/")
    target: Any = root if start == "#" else None
    for key in path:
        target = target.get(key) if isinstance(target, dict) else None
    return target


def accepting(value: Any, options: list[Schema]) -> list[Schema]:
    """The options that allow a value of this type."""

    def accepts(option: Schema) -> bool:
        if "type" not in option or (value is None and option.get("nullable")):
            return True
        allowed = option["type"] if isinstance(option["type"], list) else [option["type"]]
        return any(name in allowed for name in TYPES[float if isinstance(value, Written) else type(value)])

    return [option for option in options if accepts(option)]
