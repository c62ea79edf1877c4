"""What each API refuses of a strict schema, by the providers' documentation."""

from collections.abc import Iterator
from typing import Any

NOWHERE = {"oneOf", "allOf", "not", "prefixItems", "uniqueItems", "minLength", "maxLength", "patternProperties"}
NOT_ON_ANTHROPIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "maxItems"}


def strict_schemas(api: str, body: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By the tool's name. That of the reply's text has the name ""."""
    tools = [tool.get("function", tool) for tool in body.get("tools") or ()]
    items = body["input"] if isinstance(body.get("input"), list) else ()
    tools += [tool for item in items if item.get("type") == "additional_tools" for tool in item["tools"]]
    found = {tool["name"]: tool.get("input_schema", tool.get("parameters")) for tool in tools if tool.get("strict")}
    match api, body:
        case (
            ("messages", {"output_config": {"format": {"type": "json_schema", "schema": schema}}})
            | ("responses", {"text": {"format": {"type": "json_schema", "name": _, "strict": True, "schema": schema}}})
            | ("chat", {"response_format": {"json_schema": {"name": _, "strict": True, "schema": schema}}})
        ):
            found[""] = schema
    return found


def strict_faults(request: Any) -> Iterator[str]:
    is_anthropic, schemas = request.api == "messages", request.strict_schemas
    fields = []
    for root in schemas.values():
        if root.get("type") != "object" or "anyOf" in root:
            yield "The root of a strict schema must be an object."
        for part, through in _parts(root, root, ()):
            if part.keys() & NOWHERE or (
                is_anthropic and (part.keys() & NOT_ON_ANTHROPIC or part.get("minItems", 0) > 1)
            ):
                yield f"A strict schema has a keyword that isn't supported: {sorted(part)}"
            if not part.keys() & {"type", "anyOf", "enum", "$ref"} or ("$ref" in part and len(part) > 1):
                yield "Each part of a strict schema needs a type, or else a $ref alone."
            if is_anthropic and part.get("$ref") in through:
                yield "A strict schema must not be recursive."
            if part.get("type") == "object":
                if part.get("additionalProperties") is not False:
                    yield "additionalProperties must be false."
                if not is_anthropic and set(part["required"]) != part["properties"].keys():
                    yield "Every property must be required."
                fields += [(name in part["required"], each) for name, each in part["properties"].items()]
    optional, unions = sum(not is_required for is_required, _ in fields), sum("anyOf" in each for _, each in fields)
    if is_anthropic and (len(schemas) > 20 or optional > 24 or unions > 16):
        yield "A request may have 20 strict tools, 24 optional parameters and 16 with a union."


def _parts(part: dict[str, Any], root: dict[str, Any], through: tuple[str, ...]) -> Iterator[Any]:
    yield part, through
    if (reference := part.get("$ref")) and reference not in through:
        yield from _parts(root["$defs"][reference.removeprefix("#/$defs/")], root, (*through, reference))
    for inner in (*part.get("properties", {}).values(), *part.get("anyOf", ()), *filter(None, [part.get("items")])):
        yield from _parts(inner, root, through)
