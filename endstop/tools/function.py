"""`@tool`: a Python function as a tool."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, Unpack, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model

from endstop.exceptions import ConfigError
from endstop.records.models import ToolSchema
from endstop.tools.base import Predicate, Tool, ToolOptions
from endstop.tools.context import ToolContext
from endstop.tools.shape import Shape, no_schema

P = ParamSpec("P")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """A tool that can still be called as the function it was made from."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        process: bool = False,
        **options: Unpack[ToolOptions],
    ) -> None:
        if not callable(function):
            raise ConfigError(f"@tool takes a function, not {function!r}. Give options by name: name=...")
        name = getattr(function, "__name__", "") if name is None else name
        plain = function.func if isinstance(function, functools.partial) else function
        doc = docstring_parser.parse(inspect.getdoc(plain) or "")
        hints = _hints(plain, name)
        parameters = _parameters(function, name)
        self.function = function
        self._context_names = [p.name for p in parameters if _is_context(hints.get(p.name))]
        parameters = [p for p in parameters if p.name not in self._context_names]
        self._names = [p.name for p in parameters]
        notes = {p.arg_name: p.description for p in doc.params if p.description}
        self._shape: Shape[BaseModel] = Shape(_model(name, parameters, hints, notes), f"Tool {name!r}")
        schema = ToolSchema(
            name=name,
            description=(doc.description or "").strip() if description is None else description,
            parameters=_without_titles(self._shape.schema),
        )
        super().__init__(schema, **options)
        self.validation_may_block = self._shape.runs_code
        self.process = process
        if process and any(map(inspect.iscoroutinefunction, (plain, type(plain).__call__))):
            raise ConfigError(f"Tool {name!r} is async, so it can't have process=True. Make it a plain def.")
        if not isinstance(self.approval, bool):
            self._check_predicate("approval", self.approval)
        if self.verify is not None:
            self._check_predicate("verify", self.verify)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        values = (value for _, value in self._shape.load(arguments))
        return dict(zip(self._names, values, strict=True))

    def bind(self, ctx: ToolContext, arguments: dict[str, Any]) -> Callable[[], Any]:
        function: Callable[..., R] = self.function
        return functools.partial(function, **arguments, **dict.fromkeys(self._context_names, ctx))

    def _check_predicate(self, option: str, predicate: Any) -> None:
        if not callable(predicate):
            raise ConfigError(f"The {option} of tool {self.name!r} must be a function, not {predicate!r}.")
        for p in inspect.signature(predicate).parameters.values():
            if p.name not in (*self._names, "ctx") and p.default is p.empty and p.kind is not p.VAR_KEYWORD:
                raise ConfigError(
                    f"The {option} of tool {self.name!r} asks for {p.name!r}. Name its parameters after "
                    f"the tool's own ({', '.join([*self._names, 'ctx'])}), or take them all as **arguments."
                )


@overload
def tool(function: Callable[P, R], /) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, process: bool = False, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a sync or async function a tool. Its docstring and type hints become the description and schema.

    The options are `timeout`, `idempotent`, `approval`, `approval_timeout`, `verify`, `polling` and
    `task_queue`. The `approval` and `verify` functions take any of the tool's arguments by name, and `ctx`.
    With `process=True` each call of a sync function runs in a child process, which can be killed.

    Returns:
        The tool, which can still be called as the function. Given only options, a decorator that makes it.

    Raises:
        ConfigError: The name or an option is invalid, or a parameter has no type hint that gives a JSON Schema.
    """
    known = {"name", "description", "process", *ToolOptions.__annotations__}
    if unknown := options.keys() - known:
        raise ConfigError(f"@tool has no option {min(unknown)!r}. It has: {', '.join(sorted(known))}.")
    if function is None:
        return functools.partial(FunctionTool, **options)
    return FunctionTool(function, **options)


def bind_by_name(predicate: Predicate, ctx: ToolContext, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    """`predicate`, given those of a call's arguments that it asks for."""
    parameters = inspect.signature(predicate).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    given = {name: value for name, value in arguments.items() if takes_all or name in parameters}
    return functools.partial(predicate, **given | ({"ctx": ctx} if "ctx" in parameters else {}))


def _hints(function: Callable[..., Any], name: str) -> dict[str, Any]:
    try:
        source = function if inspect.isroutine(function) else type(function).__call__
        return typing.get_type_hints(source, include_extras=True)
    except NameError as error:
        raise ConfigError(f"A type hint of tool {name!r} needs a module-level name: {error}.") from error


def _parameters(function: Callable[..., Any], name: str) -> list[inspect.Parameter]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigError(f"Tool {name!r} is a generator. Return its result, and stream with ctx.write().")
    bound = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in bound]
    for p in parameters:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            raise ConfigError(f"A model can't fill {p} of tool {name!r}. Use plain, named parameters.")
    return parameters


def _is_context(hint: Any) -> bool:
    return hint is ToolContext or ToolContext in typing.get_args(hint)


def _model(
    name: str, parameters: list[inspect.Parameter], hints: Mapping[str, Any], notes: Mapping[str, str]
) -> type[BaseModel]:
    # Fields are numbered and aliased, so that a parameter may be called `schema`, `json` or `_id`.
    fields: dict[str, Any] = {}
    for index, p in enumerate(parameters):
        if p.name not in hints:
            raise ConfigError(f"Parameter {p.name!r} of tool {name!r} has no type hint. Add one.")
        note: dict[str, Any] = {"description": notes[p.name]} if p.name in notes else {}
        plain: Any = hints[p.name]
        hint = Annotated[plain, Field(alias=p.name, **note)]
        fields[f"field_{index}"] = (hint, ... if p.default is p.empty else p.default)
    try:
        return create_model(name or "arguments", __config__=ConfigDict(extra="forbid"), **fields)
    except PydanticUserError as error:
        raise no_schema(f"A parameter of tool {name!r}", error) from error


def _without_titles(schema: dict[str, Any]) -> dict[str, Any]:
    """Titles only repeat the names, and cost tokens on every call."""
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    return schema
