"""The JSON contract: the workflow with its input, signals and queries, and every record that Endstop writes."""

import inspect

from pydantic import BaseModel, TypeAdapter
from temporalio import workflow

import endstop
from tests.surface.package import exports, find, is_ours

# Private models, each known by some of its fields.
INPUT = {"agent", "input", "allowed_tools", "after"}
WRITTEN = {
    "query pending": {"items", "more"},
    "query events": {"events", "more"},
    "query transcript": {"start", "messages", "more"},
    "doctor check": {"name", "status", "message"},
}
# The docs offer these, though the workflow takes them by its handler for any name.
UNLISTED_SIGNALS = ["close_if_idle"]


def describe():
    records = {name.rpartition(".")[2]: value for name, value in exports().items() if _is_model(value)}
    records["Budget"] = endstop.Budget
    for name, record in records.items():
        yield from _fields(f"json {name}", record, records, written=True)
    for name, fields in WRITTEN.items():
        yield from _fields(name, model_with(fields), records, written=True)
    yield from _fields("input", model_with(INPUT), records, written=False)
    yield from _workflow(records)


def model_with(fields):
    return find(lambda value: _is_model(value) and fields <= value.model_fields.keys())


def signal_model(name):
    """A signal that has gained a field is a subclass of the form in which an earlier version of the loop takes it."""
    first = find(lambda value: _is_model(value) and vars(value).get("name") == name)
    later = [each for each in first.__subclasses__() if is_ours(each) and each.name == name] if first else []
    return max([first, *later], key=lambda each: len(each.model_fields)) if later else first


def workflow_definition():
    workflow_class, *_ = endstop.EndstopPlugin().workflows  # The other is internal.
    return workflow._Definition.must_from_class(workflow_class)


def _is_model(value):
    return is_ours(value) and issubclass(value, BaseModel)


def _workflow(records):
    definition = workflow_definition()
    yield f"workflow {definition.name}", {}
    for name in (*filter(None, definition.signals), *UNLISTED_SIGNALS):
        model = signal_model(name)
        yield f"signal {name}", {"short": short} if (short := getattr(model, "short", None)) else {}
        yield from _fields(f"signal {name}", model, records, written=False)
    for name, query in definition.queries.items():
        yield f"query {name}", {}
        for position, parameter in enumerate(list(inspect.signature(query.fn).parameters.values())[1:], 1):
            need = {"required": True} if parameter.default is parameter.empty else {"default": parameter.default}
            yield f"query {name} <{position}>", {"kind": parameter.annotation.__name__} | need


def _fields(name, model, records, *, written):
    if model is not None:
        schema = TypeAdapter(model).json_schema(mode="serialization" if written else "validation")
        if "$ref" in schema:  # A record that holds its own kind.
            schema = schema | schema["$defs"][schema["$ref"].rpartition("/")[2]]
        yield name, {}
        yield from _Schema(schema.get("$defs", {}), records, written).fields(name, schema)


class _Schema:
    """A JSON Schema, field by field. A public record is named where it is used, and a private one is spelt out."""

    def __init__(self, definitions, records, written):
        self.definitions, self.records, self.written = definitions, records, written

    def fields(self, name, schema):
        for key, field in schema.get("properties", {}).items():
            facts = {}
            if key in schema.get("required", ()):
                facts["always" if self.written else "required"] = True
            elif "default" in field and not self.written:
                facts["default"] = field["default"]
            yield from self.value(f"{name}.{key}", field, facts)

    def value(self, name, schema, facts):
        types, values = set(), set()
        for option in self.options(schema):
            if record := option.get("record"):
                types.add("object")
                values.add(record)
                continue
            literals = [option["const"]] if "const" in option else option.get("enum", [])
            values.update(literals)
            types.add("literal" if literals else option.get("format") or option.get("type", "any"))
            yield from self.fields(name, option)
            if isinstance(inner := option.get("items", option.get("additionalProperties")), dict):
                yield from self.value(f"{name}.*", inner, {})
        facts = facts | {"writes" if self.written else "reads": sorted(types)}
        yield name, {**facts, "values": sorted(values)} if values else facts

    def options(self, schema):
        if reference := schema.get("$ref", "").rpartition("/")[2]:
            return [{"record": reference}] if reference in self.records else self.options(self.definitions[reference])
        if parts := schema.get("anyOf") or schema.get("oneOf"):
            return [option for part in parts for option in self.options(part)]
        return [schema]
