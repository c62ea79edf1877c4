"""A function's parameters: which of them a model fills, as a Pydantic model, and how to call it with them."""

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo

from endstop.exceptions import ConfigError
from endstop.tools import docstring
from endstop.tools.context import ToolContext
from endstop.tools.shape import no_schema
from endstop.tools.values import key_of

CONTEXT_HINT = re.compile(r"\bToolContext\b")


class Signature:
    """`names` are the parameters that a model fills. Only their hints have to exist at run time."""

    def __init__(self, function: Callable[..., Any], tool: str, local_names: Mapping[str, Any]) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"Tool {tool!r} is a generator. Return its result, and stream with ctx.write().")
        bound = function.keywords if isinstance(function, functools.partial) else {}
        plain = function.func if isinstance(function, functools.partial) else function
        parameters = [p for p in _parameters(function) if p.name not in bound]
        # A method that is decorated in its class has no instance yet.
        self.is_unbound = bool(parameters) and parameters[0].name in ("self", "cls") and _is_in_a_class(function)
        parameters = parameters[1:] if self.is_unbound else parameters
        hints = {p.name: _hint(p, plain, tool, local_names) for p in parameters}
        filled = [p for p in parameters if not _is_context(hints[p.name])]

        self.names = [p.name for p in filled]
        self._context_names = [p.name for p in parameters if p not in filled]
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
        self._defaults = {p.name: p.default for p in filled if not isinstance(p.default, FieldInfo)}
        self.description, notes = docstring.part(_docstring(plain), [p.name for p in _parameters(plain)])
        self._fields = {p.name: _field_name(p.name, index) for index, p in enumerate(filled)}
        fields: dict[str, Any] = {self._fields[p.name]: _field(p, hints[p.name], notes.get(p.name)) for p in filled}
        try:
            config = ConfigDict(extra="forbid", protected_namespaces=())
            self.model: type[BaseModel] = create_model(tool or "arguments", __config__=config, **fields)
        except PydanticUserError as error:
            raise no_schema(f"A parameter of tool {tool!r}", error) from error
        # The name by which a model knows each parameter.
        self.keys = {name: key_of(name, self.model.model_fields[field]) for name, field in self._fields.items()}
        if len(set(self.keys.values())) < len(self.keys):
            raise ConfigError(f"Two parameters of tool {tool!r} have the same alias. Give each a name of its own.")

    def values(self, validated: BaseModel) -> dict[str, Any]:
        values = {name: getattr(validated, field) for name, field in self._fields.items()}
        for name, field in self._fields.items():
            info = self.model.model_fields[field]
            is_plain_default = self._defaults.get(name, inspect.Parameter.empty) is not inspect.Parameter.empty
            # Pydantic copies a mutable default, where Python passes the object itself.
            if is_plain_default and field not in validated.model_fields_set and not info.validate_default:
                values[name] = self._defaults[name]
        return values

    def bind(self, function: Callable[..., Any], ctx: ToolContext, values: Mapping[str, Any]) -> Callable[[], Any]:
        named = {**values, **dict.fromkeys(self._context_names, ctx)}
        positional = [named.pop(name) for name in self._positional]
        return functools.partial(function, *positional, **named)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    options: dict[str, Any] = {}
    if sys.version_info >= (3, 14):  # Its hints are evaluated when they are read, and some may not exist.
        import annotationlib

        options["annotation_format"] = annotationlib.Format.FORWARDREF
    return list(inspect.signature(function, **options).parameters.values())


def _is_in_a_class(function: Callable[..., Any]) -> bool:
    owner = getattr(function, "__qualname__", "").rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>") and not inspect.ismethod(function)


def _docstring(function: Callable[..., Any]) -> str:
    is_object = not (inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__"))
    parts = [function, type(function).__call__] if is_object and inspect.isfunction(type(function).__call__) else []
    docs = [inspect.cleandoc(each.__doc__) for each in parts if each.__doc__]
    return "\n\n".join(docs) or inspect.getdoc(function) or ""


def _hint(p: inspect.Parameter, function: Callable[..., Any], tool: str, local_names: Mapping[str, Any]) -> Any:
    if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
        raise ConfigError(f"A model can't fill {p} of tool {tool!r}. Use plain, named parameters.")
    if p.annotation is p.empty:
        raise ConfigError(f"Parameter {p.name!r} of tool {tool!r} has no type hint. Add one.")
    source = inspect.unwrap(function)
    module = sys.modules.get(getattr(source, "__module__", ""))
    global_names = getattr(source, "__globals__", None) or getattr(source.__call__, "__globals__", None)
    alone = SimpleNamespace(__annotations__={p.name: p.annotation})
    try:
        names = {**(global_names or vars(module or sys)), **local_names}
        return typing.get_type_hints(alone, names, include_extras=True)[p.name]
    except (NameError, AttributeError) as error:
        if CONTEXT_HINT.search(str(p.annotation)):
            return ToolContext
        fix = "Import it at run time, and not only for type checking"
        raise ConfigError(f"The hint of parameter {p.name!r} of tool {tool!r} is unknown: {error}. {fix}.") from error


def _is_context(hint: Any, aliases: tuple[Any, ...] = ()) -> bool:
    """`aliases` are those that `hint` is inside of. One may be recursive."""
    if type(hint).__name__ == "TypeAliasType":
        return hint not in aliases and _is_context(hint.__value__, (*aliases, hint))
    is_one = (typing.get_origin(hint) or hint) is ToolContext
    return is_one or any(_is_context(each, aliases) for each in typing.get_args(hint))


def _field_name(name: str, index: int) -> str:
    """A parameter may be called `schema`, `json` or `_id`, which a field may not."""
    return f"field__{index}" if name.startswith("_") or hasattr(BaseModel, name) or name == "Config" else name


def _field(p: inspect.Parameter, hint: Any, note: str | None) -> tuple[Any, Any]:
    base, *given = typing.get_args(hint) if typing.get_origin(hint) is Annotated else [hint]
    # The later of two settings wins, so the user's own alias stands.
    parts = [base, Field(validation_alias=p.name), *given]
    if note:
        parts.append(Field(description=note))
    return Annotated[tuple(parts)], ... if p.default is p.empty else p.default
