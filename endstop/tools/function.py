"""`@tool`: a Python function as a tool."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, Generic, ParamSpec, TypeVar, Unpack, overload

from pydantic import BaseModel

from endstop.exceptions import ConfigError
from endstop.records.models import ToolSchema
from endstop.tools.base import InvalidArgumentsError, Pinned, Predicate, Tool, ToolOptions
from endstop.tools.context import ToolContext
from endstop.tools.lazy import to_its_end
from endstop.tools.shape import Shape
from endstop.tools.signature import Signature
from endstop.tools.values import as_data, as_given, essence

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
        if isinstance(function, classmethod):
            raise ConfigError(f"Make a tool of a class method after its class: tool(Class.{function.__name__}).")
        if not callable(function):
            raise ConfigError(f"@tool takes a function, not {function!r}. Give options by name: name=...")
        name = getattr(function, "__name__", "") if name is None else name
        self.function = function
        self._signature = Signature(function, name, _local_names(function))
        self.lacks_instance = self._signature.is_unbound
        self._attribute = name
        self._shape: Shape[BaseModel] = Shape(self._signature.model, f"Tool {name!r}")
        schema = ToolSchema(
            name=name,
            description=self._signature.description if description is None else description,
            parameters=_without_titles(self._shape.schema),
        )
        super().__init__(schema, **options)
        self.exact_schema = self._shape.exact_schema
        self.validation_may_block = self._shape.runs_code
        self.process = process
        plain = function.func if isinstance(function, functools.partial) else function
        if process and sys.platform == "win32":
            raise ConfigError(f"Tool {name!r} has process=True, which doesn't work on Windows.")
        if process and any(map(inspect.iscoroutinefunction, (plain, type(plain).__call__))):
            raise ConfigError(f"Tool {name!r} is async, so it can't have process=True. Make it a plain def.")
        if not isinstance(self.approval, bool):
            self._check_predicate("approval", self.approval)
        if self.verify is not None:
            self._check_predicate("verify", self.verify)
        if self.undo is not None:
            self._check_predicate("undo", self.undo, "result")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute = attribute

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        """On a method, each instance has a tool of its own."""
        if instance is None or not self.lacks_instance:
            return self
        bound = copy.copy(self)
        bound.function, bound.lacks_instance = types.MethodType(self.function, instance), False
        if not isinstance(getattr(instance, "__dict__", None), dict):  # A class, or an instance with slots.
            return bound
        # Kept, since agents are told apart by whether they have the very same tools.
        kept: FunctionTool[..., R] = vars(instance).setdefault(f"_tool_{self._attribute}", bound)
        return kept if getattr(kept.function, "__self__", None) is instance else bound

    @property
    def parameter_names(self) -> Collection[str]:
        """The names by which `approval` and `verify` can ask for arguments."""
        return self._signature.names

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._signature.values(self._shape.load(arguments))

    def pin(self, arguments: dict[str, Any]) -> Pinned:
        return self._shape.pin(arguments, keeps_unset=True)

    def rewritten(self, changed: Mapping[str, Any], kept: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
        keys = self._signature.keys
        unchanged = {keys[name]: given[keys[name]] for name in kept if keys[name] in given}
        whole = unchanged | {keys.get(name, name): as_data(value) for name, value in changed.items()}
        sparse = unchanged | {keys.get(name, name): as_given(value) for name, value in changed.items()}
        if sparse == whole:
            return whole
        # Without its unset fields, one member of a union may be taken for another.
        with suppress(InvalidArgumentsError):
            one, other = self.validate(sparse), self.validate(whole)
            if all(essence(one[name]) == essence(other[name]) for name in changed):
                return sparse
        return whole

    def bind(self, ctx: ToolContext, arguments: dict[str, Any]) -> Callable[[], Any]:
        return to_its_end(self._signature.bind(self.function, ctx, arguments))

    def _check_predicate(self, option: str, predicate: Any, *more: str) -> None:
        if not callable(predicate):
            raise ConfigError(f"The {option} of tool {self.name!r} must be a function, not {predicate!r}.")
        known = (*self.parameter_names, *more, "ctx")
        for p in inspect.signature(predicate).parameters.values():
            if p.name not in known and p.default is p.empty and p.kind is not p.VAR_KEYWORD:
                raise ConfigError(
                    f"The {option} of tool {self.name!r} asks for {p.name!r}. Name its parameters after "
                    f"the tool's own ({', '.join(known)}), or take them all as **arguments."
                )


@overload
def tool(function: Callable[P, R], /) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, process: bool = False, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a sync or async function a tool. Its docstring and type hints become the description and schema.

    The options are `timeout`, `idempotent`, `approval`, `approval_timeout`, `verify`, `polling`, `task_queue`,
    `read_only`, `undo`, `parallel`, `untrusted`, `aliases` and `deferred`. The functions among them take any of the
    tool's arguments by name, and `ctx`.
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


def _local_names(function: Callable[..., Any]) -> dict[str, Any]:
    """What a hint may name if `function` is defined inside another that is still running, as Pydantic has it."""
    owner, _, _ = getattr(function, "__qualname__", "").rpartition(".<locals>.")
    frame = inspect.currentframe()
    while owner and frame and frame.f_code.co_qualname != owner:
        frame = frame.f_back
    return dict(frame.f_locals) if owner and frame else {}


def _without_titles(schema: dict[str, Any]) -> dict[str, Any]:
    """Titles only repeat the names, and cost tokens on every call."""
    for part in (schema, *schema["properties"].values()):
        part.pop("title", None)
    for name, shared in schema.get("$defs", {}).items():
        for key, part in ((name, shared), *shared.get("properties", {}).items()):
            # In a nested type, a title that says more than the name is its author's, and stays.
            if part.get("title") in (key, key.title().replace("_", " ").strip()):
                del part["title"]
    return schema
