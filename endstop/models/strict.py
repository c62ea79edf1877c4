"""Schemas in the narrow form that a provider's constrained decoding takes.

What a provider can't enforce is reported by its field's name. Our own validation still goes by the whole schema.
A schema stays plain if its narrow form would keep the model from saying something that the whole one allows.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from endstop.models import normalise, omitting
from endstop.models.adapter import ModelRequest
from endstop.records.models import ToolSchema

Json = dict[str, Any]

KEPT = {"type", "description", "enum", "const", "pattern", "format"}
# These constrain nothing, or are dealt with one by one.
SILENT = {"title", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator", "$schema", "$comment"}
SILENT |= {"$defs", "definitions", "$ref", "anyOf", "oneOf", "properties", "required", "additionalProperties", "items"}
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
# The bounds in the ready-made tools, and in that of a sub-agent. A user can't change them, so they get no warning.
OF_OUR_TOOLS = re.compile(
    r"\w+ of (read_artifact\.\w+|sleep\.seconds|read_file\.(line|column)|(list|search)_files\.(offset|pattern))"
    r"|minLength of (ask_user\.question|run_command\.command|[^.]+\.task)"
)


@dataclass(frozen=True)
class Dialect:
    """`per_schema` and `per_request` limit the counts in `Narrowed`."""

    keywords: frozenset[str]
    requires_all: bool
    allows_recursion: bool
    per_schema: tuple[tuple[str, int], ...] = ()
    per_request: tuple[tuple[str, int], ...] = ()


OPENAI = Dialect(
    frozenset(KEPT | BOUNDS),
    requires_all=True,
    allows_recursion=True,
    per_schema=(("fields", 5_000), ("enum values", 1_000), ("levels", 10)),
)
ANTHROPIC = Dialect(
    frozenset(KEPT),
    requires_all=False,
    allows_recursion=False,
    per_request=(("strict tools", 20), ("optional fields", 24), ("fields with a union", 16)),
)


class StrictTool(ToolSchema):
    """A tool whose `parameters` the provider is to enforce."""


class UnenforceableError(Exception):
    """The message names the field."""


@dataclass
class Narrowed:
    """A schema in one dialect. `loosened` names the constraints that became mere descriptions."""

    dialect: Dialect
    schema: Json = field(default_factory=dict)
    loosened: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=lambda: {"strict tools": 1})

    def count(self, what: str, more: int) -> None:
        self.counts[what] = self.counts.get(what, 0) + more

    def part(self, schema: Any, path: str, level: int) -> Json:
        if not isinstance(schema, dict) or not schema.keys() & {"type", "$ref", "anyOf", "oneOf", "enum", "const"}:
            raise UnenforceableError(f"{path} may be any value")
        if schema.get("nullable") is True:  # As OpenAPI writes it.
            plain = {key: value for key, value in schema.items() if key != "nullable"}
            return _either(self.part(plain, path, level), {"type": "null"})
        if "allOf" in schema or ("properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}):
            raise UnenforceableError(f"{path} combines several schemas")
        if "$ref" in schema:  # Nothing may stand beside one.
            return {"$ref": schema["$ref"].replace("#/definitions/", "#/$defs/")}
        made = self._constraints(schema, path)
        self.count("enum values", len(schema.get("enum", ())))
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            made["anyOf"] = [self.part(branch, path, level) for branch in branches]
        kinds = schema.get("type", ())
        if "array" in kinds:
            if "prefixItems" in schema:
                raise UnenforceableError(f"{path} is a tuple")
            made["items"] = self.part(schema.get("items"), f"{path}[]", level)
        return made | self._object(schema, path, level + 1) if "object" in kinds else made

    def _constraints(self, schema: Json, path: str) -> Json:
        made = {key: value for key, value in schema.items() if self._is_enforced(key, value)}
        if "const" in made:
            made["enum"] = [made.pop("const")]
        others = {
            key: value for key, value in schema.items() if key not in SILENT and not self._is_enforced(key, value)
        }
        self.loosened += [f"{key} of {path}" for key in others]
        if others := others | {key: schema[key] for key in schema.keys() & {"default"}}:
            made["description"] = f"{made.get('description', '')} {json.dumps(others, ensure_ascii=False)}".strip()
        return made

    def _is_enforced(self, key: str, value: Any) -> bool:
        if key == "minItems" and value in (0, 1):
            return True
        is_odd = (key == "format" and value not in FORMATS) or (key == "pattern" and NOT_REGULAR.search(value))
        return key in self.dialect.keywords and not is_odd

    def _object(self, schema: Json, path: str, level: int) -> Json:
        given, required = schema.get("properties", {}), schema.get("required", [])
        # A tool with no fields takes none, but a field that is an object with none is meant to hold anything.
        others = schema.get("additionalProperties", not given and (level > 1 or "properties" not in schema))
        if others is not False or schema.get("patternProperties") or set(required) - given.keys():
            raise UnenforceableError(f"{path} is an object with free-form keys")
        fields = {name: self.part(each, f"{path}.{name}", level) for name, each in given.items()}
        optional = [name for name in fields if name not in required]
        self.counts["levels"] = max(self.counts.get("levels", 0), level)
        self.count("fields", len(fields))
        self.count("optional fields", len(optional))
        self.count("fields with a union", sum("anyOf" in each for each in fields.values()))
        if self.dialect.requires_all:
            fields |= {name: _either(omitting.SCHEMA, fields[name]) for name in optional}
            self.count("enum values", len(optional))
        required = [name for name in fields if self.dialect.requires_all or name in required]
        made = {"properties": fields, "required": required, "additionalProperties": False}
        # A reference can hold no words of its own, so they go to the object.
        said = {name: self._constraints(each, f"{path}.{name}") for name, each in given.items() if "$ref" in each}
        if notes := [f"{name}: {each['description']}" for name, each in said.items() if each.get("description")]:
            return made | {"description": "\n".join([schema.get("description", ""), *notes]).strip()}
        return made


def _either(*branches: Json) -> Json:
    """One union of them all. A branch that is only a union itself gives this one its branches and its words."""
    made: Json = {"anyOf": []}
    for branch in branches:
        is_union = "anyOf" in branch and branch.keys() <= {"anyOf", "description"}
        made = (
            made | (branch if is_union else {}) | {"anyOf": made["anyOf"] + (branch["anyOf"] if is_union else [branch])}
        )
    return made


def for_provider(request: ModelRequest, dialect: Dialect, warn: Callable[[str], object]) -> ModelRequest:
    """`request` with each schema that this provider can enforce in its form. It is warned of the rest."""
    used: dict[str, int] = {}

    def enforced(name: str, schema: Json) -> Json | None:
        try:
            narrowed = _narrowed(name, json.dumps(schema), dialect)
            totals = {what: used.get(what, 0) + count for what, count in narrowed.counts.items()}
            _check(totals, dialect.per_request, "request")
        except (UnenforceableError, TypeError, AttributeError, RecursionError) as error:
            cause = error if isinstance(error, UnenforceableError) else "its schema is malformed or nests too deep"
            warn(f"strict is off for {name or 'the reply'} on {request.model}: {cause}. It is still validated.")
            return None
        used.update(totals)
        if loosened := ", ".join(each for each in narrowed.loosened if not OF_OUR_TOOLS.fullmatch(each)):
            warn(f"{request.model} can't enforce the {loosened}. That is still validated.")
        return narrowed.schema

    if request.reply_schema:
        return replace(request, reply_schema=enforced("", request.reply_schema))
    tools = list(request.tools)
    fixed = sum(tool.name not in request.deferred for tool in tools)
    # The terminals end the fixed tools, and matter most. A found tool gets what is left, so it changes no earlier one.
    for at in (*reversed(range(fixed)), *range(fixed, len(tools))):
        tool = tools[at]
        if schema := enforced(tool.name, normalise.parameters(tool.parameters)):
            tools[at] = StrictTool(name=tool.name, description=tool.description, parameters=schema)
    return replace(request, tools=tools)


@lru_cache(maxsize=1024)
def _narrowed(name: str, encoded: str, dialect: Dialect) -> Narrowed:
    schema, narrowed = json.loads(encoded), Narrowed(dialect)
    shared = schema.get("$defs") or schema.get("definitions") or {}
    if not dialect.allows_recursion:
        try:
            TopologicalSorter({each: set(_references(part)) for each, part in shared.items()}).prepare()
        except CycleError as error:
            raise UnenforceableError(f"{error.args[1][0]} holds itself") from None
    if unknown := set(_references(schema)) - shared.keys():
        raise UnenforceableError(f"it refers to {min(unknown)}, which isn't in its $defs")
    narrowed.schema = narrowed.part(schema, name, 0)
    if shared:
        narrowed.schema["$defs"] = {
            each: narrowed.part(part, f"{name}.{each}".lstrip("."), 0) for each, part in shared.items()
        }
    _check(narrowed.counts, dialect.per_schema, "schema")
    return narrowed


def _check(counts: dict[str, int], limits: tuple[tuple[str, int], ...], holder: str) -> None:
    for what, limit in limits:
        if counts.get(what, 0) > limit:
            raise UnenforceableError(f"a {holder} may have {limit:,} {what}")


def _references(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        yield reference.rpartition("/")[2]
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from _references(part)
