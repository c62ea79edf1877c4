"""An MCP tool's JSON Schema, which was written for no provider in particular and may be faulty."""

import contextlib
import copy
import functools
import itertools
import operator
from typing import Any, cast

from endstop.records.data import clip
from endstop.tools.base import InvalidArgumentsError

Schema = dict[str, Any]

MOST_ERRORS = 20
COMBINERS = ("allOf", "anyOf", "oneOf")
HOLD_SCHEMAS = {*COMBINERS, "items", "prefixItems", "additionalProperties", "not", "if", "then", "else"}
HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
MAY_BE_NULL = {"default", "const"}


def as_object(schema: Any) -> Schema | None:
    """`schema` with the top that MCP requires, or None if it describes something other than an object."""
    if not isinstance(schema := schema or {}, dict):
        return None
    kind = schema.get("type") or "object"
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        return None
    top = {key: value for key, value in schema.items() if key not in ("properties", "required", "$schema")}
    if isinstance(properties := schema.get("properties"), dict):
        top["properties"] = {name: part if isinstance(part, dict | bool) else {} for name, part in properties.items()}
    if isinstance(required := schema.get("required"), list):
        top["required"] = [name for name in required if isinstance(name, str)]
    if isinstance(dialect := schema.get("$schema"), str):
        top["$schema"] = dialect
    return top | {"type": "object"}


def for_models(schema: Schema) -> Schema:
    """A plain object at the top, as providers insist. It may allow more than `schema`, never less."""
    root = _repaired(_valid(_repaired(schema)))
    top = _followed(root, root)
    properties, required = dict(top.get("properties", {})), list(top.get("required", ()))
    for combiner in COMBINERS:
        for branch in (_followed(b, root) for b in top.get(combiner, ()) if isinstance(b, dict)):
            required += branch.get("required", ()) if combiner == "allOf" else ()
            for name, field in branch.get("properties", {}).items():
                if properties.setdefault(name, field) != field:
                    properties[name] = {"allOf" if combiner == "allOf" else "anyOf": [properties[name], field]}
    dropped = {*COMBINERS, "not", "enum", "required", "$schema"}
    plain = {key: value for key, value in top.items() if key not in dropped}
    plain |= {"type": "object", "properties": properties}
    return plain | ({"required": list(dict.fromkeys(required))} if required else {})


def check_arguments(schema: Schema, arguments: dict[str, Any]) -> None:
    """Raise `InvalidArgumentsError` with a line for each fault."""
    import jsonschema
    import referencing

    try:
        dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        # With a registry of our own, nothing is ever fetched.
        validator = dialect(_repaired(schema), registry=referencing.Registry())
        faults = list(itertools.islice(validator.iter_errors(arguments), MOST_ERRORS))
    except Exception:  # The fault is the schema's, such as a pattern that Python lacks. The server will judge.
        return
    lines = [f"{'.'.join(map(str, f.absolute_path)) or 'arguments'}: {clip(f.message, 300)}" for f in faults]
    if lines:
        raise InvalidArgumentsError("\n".join(lines))


def _valid(schema: Schema) -> Schema:
    """Without the keywords that break JSON Schema, since a provider would refuse every tool for one of them."""
    from jsonschema import Draft202012Validator

    valid = copy.deepcopy(schema)
    faults = Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(schema)
    paths = {tuple(fault.absolute_path) for fault in faults}
    for path in map(list, sorted(paths, key=len, reverse=True)):
        while isinstance(path[-1], int):
            path.pop()
        with contextlib.suppress(LookupError):  # It went with an earlier fault.
            holder = functools.reduce(operator.getitem, path[:-1], cast(Any, valid))
            if len(path) > 1 and path[-2] in HOLD_NAMED_SCHEMAS and not isinstance(holder[path[-1]], dict):
                holder[path[-1]] = {}
            else:
                del holder[path[-1]]
    return valid


def _repaired(schema: Any) -> Any:
    """Without references to other documents, nor the slips that make a provider refuse a whole request."""
    if isinstance(schema, list):
        return [_repaired(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    repaired: Schema = {}
    for key, value in schema.items():
        if (
            (value is None and key not in MAY_BE_NULL)
            or (key == "required" and not isinstance(value, list))
            or (key == "$ref" and not str(value).startswith("#"))
            or (key in HOLD_NAMED_SCHEMAS and not isinstance(value, dict))
        ):
            continue
        if key in HOLD_NAMED_SCHEMAS:
            repaired[key] = {name: _repaired(part) for name, part in value.items()}
        else:
            repaired[key] = _repaired(value) if key in HOLD_SCHEMAS else value
    if repaired.get("type") == "array":
        repaired.setdefault("items", {})
    return repaired


def _followed(schema: Schema, root: Schema) -> Schema:
    """`schema` with what its `$ref` names in place of it."""
    if "$ref" not in schema:
        return schema
    target: Any = root
    for part in schema["$ref"].split("/")[1:]:
        target = target.get(part) if isinstance(target, dict) else None
    merged = (target if isinstance(target, dict) else {}) | schema
    del merged["$ref"]
    return merged
