"""The tools of an MCP server. The `mcp` package is loaded only when a server is first used."""

import asyncio
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import os
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from endstop import background, forks
from endstop.exceptions import ConfigError, how_to_install
from endstop.records.budget import seconds
from endstop.records.data import clean, clip
from endstop.records.models import ToolSchema
from endstop.tools.base import (
    Notes,
    Predicate,
    Tool,
    ToolError,
    ToolOptions,
    Toolset,
    check_aliases,
    check_flag,
    check_name,
)
from endstop.tools.context import ToolContext
from endstop.tools.mcp.schema import check_arguments, for_models
from endstop.tools.mcp.target import Endpoint, Program

if TYPE_CHECKING:
    from endstop.tools.mcp.pool import Pool
    from endstop.tools.mcp.session import Offer

T = TypeVar("T")
Call = Callable[[dict[str, Any]], Awaitable[Any]]
HeadersFunction = Callable[[ToolContext], Mapping[str, str] | Awaitable[Mapping[str, str]]]

LONGEST_SERVER_NAME = 32
LONGEST_INSTRUCTIONS = 8_000


class MCPServer(Toolset):
    """An MCP server whose tools an agent may call. The model knows each as `name__tool`.

    Args:
        command: The program and its arguments, for a server over stdio.
        env: Variables for that program. It inherits only a few harmless ones, such as PATH.
        cwd: Its working folder.
        url: The endpoint of a server over streamable HTTP.
        headers: Sent with each request to it. Or a function of a `ToolContext`, sync or async, that gives them
            for a run. It is asked before each listing and call, and each set of headers has its own session.
        only: The tools to keep, by the server's own names. The default is all.
        per_tool: Options for some of the tools, by the server's own names. They win over `options`. A tool's
            `aliases` go here, and are the names that the server had for it before.
        options: Options for every tool, as on `@tool`. With `deferred=True`, the model is sent only those that it
            has found with `find_tools`.

    Raises:
        ConfigError: The name or an option is invalid, the `mcp` extra is missing, or the arguments don't describe
            exactly one of a program and a URL.
    """

    # Two servers of one name are not the same server.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str | os.PathLike[str]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | HeadersFunction | None = None,
        only: Sequence[str] | None = None,
        per_tool: Mapping[str, ToolOptions] | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        super().__init__(check_name(name, "An MCP server"))
        owner = f"MCP server {name!r}"
        if len(name) > LONGEST_SERVER_NAME:
            raise ConfigError(f"The name of {owner} is over {LONGEST_SERVER_NAME} characters long.")
        if not all(map(importlib.util.find_spec, ("mcp", "jsonschema"))):
            raise ConfigError(f"{owner} needs more packages. {how_to_install('mcp')}")
        self._target: Program | Endpoint
        if command is not None and url is None and headers is None:
            self._target = Program(owner, command, env, cwd)
        elif url is not None and command is None and env is None and cwd is None:
            self._target = Endpoint(owner, url, None if callable(headers) else headers)
        else:
            raise ConfigError(f"Give {owner} either command= (with env= and cwd=) or url= (with headers=).")
        if isinstance(only, str):
            raise ConfigError(f"only= of {owner} is a list of names: only=[{only!r}].")
        self._only = None if only is None else set(only)
        self._options = options
        self._per_tool = dict(per_tool or {})
        for given in (options, *self._per_tool.values()):
            _check_options(name, given)
        if "aliases" in options:
            raise ConfigError(f"An alias is one tool's. Give {owner} per_tool={{'new': {{'aliases': ['old']}}}}.")
        self._aliases = {tool: check_aliases(own.get("aliases", ()), tool) for tool, own in self._per_tool.items()}
        self._headers_function = headers if callable(headers) else None
        self._pool: Pool | None = None
        self._view = self._view_of(self._target)

    def __repr__(self) -> str:
        return f"<{self._target}>"

    def for_run(self, ctx: ToolContext) -> Toolset | Awaitable[Toolset]:
        if not self._headers_function:
            return self
        with self._asking_for_headers():
            headers = self._headers_function(ctx)
        return self._once_given(headers) if inspect.isawaitable(headers) else self._with(headers)

    async def tools(self) -> Sequence[Tool]:
        """Raises `ToolError` if the server can't be reached, and `ConfigError` if a named tool is missing."""
        if self._headers_function:
            raise ConfigError(f"The headers of {self._target} depend on the run, so ask for_run(ctx) for its tools.")
        return await self._view.tools()

    def approvals(self) -> Mapping[str, bool | Predicate]:
        own = {name: options["approval"] for name, options in self._per_tool.items() if "approval" in options}
        former = {alias: how for name, how in own.items() for alias in self._aliases[name]}
        return {"*": self._options.get("approval", False)} | former | own

    def renamed(self) -> Mapping[str, str]:
        legal = functools.partial(_legal_name, self.name)
        return {legal(alias): legal(tool) for tool, aliases in self._aliases.items() for alias in aliases}

    @property
    def deferred(self) -> bool:
        return any(options.get("deferred") for options in (self._options, *self._per_tool.values()))

    def notes(self) -> Notes:
        return self._view.notes()

    async def close(self) -> None:
        if self._pool:
            await _in_background(self._pool.close())

    @contextlib.contextmanager
    def _asking_for_headers(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = self._target.safe_error(f"{type(error).__name__}: {error}")
            raise ToolError(f"The headers function of MCP server {self.name!r} failed. {cause}") from error

    async def _once_given(self, headers: Awaitable[object]) -> Toolset:
        with self._asking_for_headers():
            given = await headers
        return self._with(given)

    def _with(self, headers: object) -> Toolset:
        assert isinstance(self._target, Endpoint)
        return self._view_of(self._target.with_headers(headers))

    def _view_of(self, target: Program | Endpoint) -> Toolset:
        return _View(self.name, lambda: _in_background(self._listed(target)), self._notes)

    def _notes(self, offer: "Offer") -> Notes:
        heading = f"The MCP server {self.name!r} says this about its tools, whose names begin with {self.name}__:"
        said = clip(offer.instructions.strip(), LONGEST_INSTRUCTIONS)
        warnings = tuple(
            f"The tool {name!r:.100} of {self._target} is left out: {why}."
            for name, why in offer.left_out.items()
            if self._only is None or name in self._only
        )
        return Notes(f"{heading}\n{said}" if said else "", warnings)

    async def _listed(self, target: Program | Endpoint) -> tuple["Offer", Sequence[Tool]]:
        if self._pool is None:
            from endstop.tools.mcp.pool import Pool

            self._pool = Pool(self._build)
            forks.renew_in_child(self._pool, Pool.begin_empty)
        return await self._pool.listed(target)

    async def _call(self, target: Program | Endpoint, tool: str, arguments: dict[str, Any]) -> Any:
        assert self._pool
        return await _in_background(self._pool.call(target, tool, arguments))

    def _build(self, target: Program | Endpoint, offer: "Offer") -> Sequence[Tool]:
        offered = {listing.name for listing in offer.listings}
        # A misspelt name must not leave the tool that it meant without its approval.
        if missing := {*(self._only or ()), *self._per_tool} - offered - offer.left_out.keys():
            raise ConfigError(f"{self._target} has no tool {min(missing)!r}. It has: {', '.join(sorted(offered))}.")
        tools: dict[str, Tool] = {}
        for listing in sorted(offer.listings, key=lambda listing: listing.name):
            if self._only is None or listing.name in self._only:
                name = _legal_name(self.name, listing.name)
                call = functools.partial(self._call, target, listing.name)
                options = self._options | self._per_tool.get(listing.name, {})
                options["aliases"] = [_legal_name(self.name, alias) for alias in self._aliases.get(listing.name, ())]
                description = listing.description or listing.title or ""
                tools.setdefault(name, MCPTool(name, description, listing.input_schema, call, **options))
        return tuple(tools.values())


class _View(Toolset):
    """A server as it is with one set of headers, which may change what it offers."""

    def __init__(
        self,
        name: str,
        listed: Callable[[], Awaitable[tuple["Offer", Sequence[Tool]]]],
        notes: Callable[["Offer"], Notes],
    ) -> None:
        super().__init__(name)
        self._listed, self._notes = listed, notes
        self._offer: Offer | None = None

    async def tools(self) -> Sequence[Tool]:
        self._offer, tools = await self._listed()
        return tools

    def notes(self) -> Notes:
        return self._notes(self._offer) if self._offer else Notes()

    async def close(self) -> None:
        """The sessions are the server's to close."""


class MCPTool(Tool):
    """The model is shown a schema that every provider takes. Its calls are held to the server's own."""

    def __init__(
        self, name: str, description: str, schema: dict[str, Any], call: Call, **options: Unpack[ToolOptions]
    ) -> None:
        shown = ToolSchema(name=name, description=clean(description), parameters=for_models(schema))
        super().__init__(shown, **options)
        self._input_schema = schema
        self._call = call

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        check_arguments(self._input_schema, arguments)
        return arguments

    def bind(self, ctx: ToolContext, arguments: dict[str, Any]) -> Callable[[], Any]:
        return functools.partial(self._call, arguments)


def _check_options(name: str, options: ToolOptions) -> None:
    known = ToolOptions.__annotations__.keys()
    if not isinstance(options, Mapping):
        raise ConfigError(f"per_tool= of MCP server {name!r} maps names to options: {{'approval': True}}.")
    if unknown := options.keys() - known:
        raise ConfigError(f"MCP server {name!r} has no option {min(unknown)!r}. Tools have: {', '.join(known)}.")
    for option in ("timeout", "approval_timeout"):
        if (duration := options.get(option)) is not None:
            seconds(duration, f"The {option} of MCP server {name!r}")
    for option in ("parallel", "untrusted", "deferred"):
        check_flag(options.get(option, False), f"{option}= of MCP server {name!r}")


def _legal_name(server: str, tool: str) -> str:
    """It depends on no other tool, so it stays the same when the server's list changes."""
    name = f"{server}__{tool}"
    legal = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if legal == name and len(name) <= 64:
        return name
    return f"{legal[:55]}_{hashlib.sha256(clean(tool).encode()).hexdigest()[:8]}"


async def _in_background(work: Coroutine[Any, Any, T]) -> T:
    """Sessions live on a loop of their own, so that callers on any loop can share them."""
    return await asyncio.wrap_future(background.submit(work, thread="endstop-mcp"))
