"""The Python surface: names, signatures, option keys, attributes and base classes."""

import ast
import dataclasses
import inspect
import textwrap
import typing
from functools import cache
from inspect import Parameter

from pydantic import BaseModel

from endstop.tools import Tool
from tests.surface.package import exports, is_ours

SPECIAL_METHODS = {"__add__", "__aenter__", "__aexit__", "__call__"}
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
STARS = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}


def describe():
    public = exports()
    for name, value in public.items():
        if inspect.isclass(value):
            yield from _class(name, value, public)
        elif inspect.isfunction(value):
            yield name, {"kind": _kind(value, "function")}
            yield from _parameters(name, value)
        elif typing.get_origin(value) is typing.Annotated:
            classes = typing.get_args(typing.get_args(value)[0])
            yield name, {"kind": "union", "values": sorted(each.__name__ for each in classes)}
        else:
            yield name, {"kind": "object"}
    # `@tool` passes its options on to this constructor, which has their defaults.
    for name, parameter in inspect.signature(Tool).parameters.items():
        if parameter.default is not Parameter.empty:
            yield f"endstop.tool({name})", {"default": _plain(parameter.default)}


def members(cls):
    """The public methods, properties and constants of a class, with those inherited from Endstop's classes."""
    found = {name: member for base in reversed(cls.__mro__) if is_ours(base) for name, member in vars(base).items()}
    public = {name: each for name, each in found.items() if not name.startswith("_") or name in SPECIAL_METHODS}
    fields = getattr(cls, "__dataclass_fields__", {})
    return {name: member for name, member in public.items() if name not in fields and not hasattr(BaseModel, name)}


def _class(name, cls, public):
    bases = [base for base in cls.__mro__[1:-1] if base.__module__ == "builtins" or base in public.values()]
    yield name, {"kind": "class", "bases": sorted(base.__name__ for base in bases)}
    is_protocol = typing.Protocol in cls.__bases__
    if issubclass(cls, BaseModel):
        yield from _model_parameters(name, cls)
    elif inspect.isfunction(cls.__init__) and not is_protocol:
        yield from _parameters(name, cls.__init__, skip=1)
        for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
            if field.init and field.default_factory is not dataclasses.MISSING:
                yield f"{name}({field.name})", {"default": _plain(field.default_factory())}
    for attribute in _attributes(cls):
        yield f"{name}.{attribute}", {"kind": "attribute"}
    for path, facts in _members(name, cls):
        # Users implement a protocol, so they would have to provide whatever is added to it.
        yield path, {**facts, "required": True} if is_protocol else facts


def _members(name, cls):
    for member_name, member in members(cls).items():
        path = f"{name}.{member_name}"
        if isinstance(member, classmethod | staticmethod):
            yield path, {"kind": _kind(member.__func__, "class method")}
            yield from _parameters(path, member.__func__, skip=int(isinstance(member, classmethod)))
        elif inspect.isfunction(member):
            yield path, {"kind": _kind(member, "method")}
            yield from _parameters(path, member, skip=1)
        else:
            yield path, {"kind": "attribute"}


def _kind(function, kind):
    return f"async {kind}" if inspect.iscoroutinefunction(function) else kind


def _attributes(cls):
    """What instances have, except for a model's fields, which its constructor and its JSON already pin."""
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    for base in filter(is_ours, cls.__mro__):
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor) and constructor.__code__.co_filename.endswith(".py"):
            yield from _assigned(constructor)


@cache
def _assigned(constructor):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor))))
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if ast.unparse(node.value) == "self" and not node.attr.startswith("_")]


def _model_parameters(name, model):
    for field_name, field in model.model_fields.items():
        default = Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)
        parameter = Parameter(field.alias or field_name, Parameter.KEYWORD_ONLY, default=default)
        yield f"{name}({parameter.name})", _passing(parameter, 0) | _need(parameter)


def _parameters(name, function, skip=0):
    """Overloads and `Unpack` say what a `*` or `**` takes. Without them, the star itself is pinned."""
    overloads = typing.get_overloads(function)
    for form in (*overloads, function):
        for position, parameter in enumerate(list(inspect.signature(form).parameters.values())[skip:], 1):
            if typing.get_origin(parameter.annotation) is typing.Unpack:
                yield from _options(name, *typing.get_args(parameter.annotation))
            elif parameter.kind not in STARS:
                need = _need(parameter) if form is function else {}
                yield f"{name}({parameter.name})", _passing(parameter, position) | need
            elif not overloads:
                yield f"{name}({STARS[parameter.kind]})", {}


def _options(name, typed_dict):
    for key in typed_dict.__annotations__:
        need = {"required": True} if key in typed_dict.__required_keys__ else {}
        # An option of a run's start that is left out is None. Other kinds of option have their defaults elsewhere.
        default = {"default": None} if "allowed_tools" in typed_dict.__annotations__ else {}
        yield f"{name}({key})", {"by_name": True} | need | default


def _passing(parameter, position):
    facts = {}
    if parameter.kind in BY_POSITION:
        facts["position"] = position
    if parameter.kind in BY_NAME:
        facts["by_name"] = True
    if literals := sorted(_literals(parameter.annotation)):
        facts["values"] = literals
    return facts


def _need(parameter):
    return {"required": True} if parameter.default is Parameter.empty else {"default": _plain(parameter.default)}


def _literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [value for part in typing.get_args(annotation) for value in _literals(part)]


def _plain(default):
    """A default as JSON. A record shows only what differs from its own defaults, so it can gain a field."""
    if isinstance(default, BaseModel):
        return default.model_dump(mode="json", exclude_defaults=True)
    if dataclasses.is_dataclass(default):
        values = {field: getattr(default, field.name) for field in dataclasses.fields(default)}
        return {field.name: _plain(value) for field, value in values.items() if value != field.default}
    if isinstance(default, tuple | list):
        return [_plain(item) for item in default]
    if isinstance(default, str | int | float | dict | None):
        return default
    return f"<{type(default).__name__}>" if " at 0x" in str(default) else str(default)
