"""The tools of an MCP server. The `mcp` package is loaded only when a server is first used."""

import asyncio
import functools
import hashlib
import importlib.util
import os
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from endstop.exceptions import ConfigError
from endstop.records.budget import seconds
from endstop.records.data import clean, clip
from endstop.records.models import ToolSchema
from endstop.tools.base import Notes, Predicate, Tool, ToolOptions, Toolset, check_name
from endstop.tools.context import ToolContext
from endstop.tools.mcp.schema import check_arguments, for_models
from endstop.tools.mcp.target import Endpoint, Program

if TYPE_CHECKING:
    from endstop.tools.mcp.session import Connection, Offer

T = TypeVar("T")
Call = Callable[[dict[str, Any]], Awaitable[Any]]

LONGEST_SERVER_NAME = 32
LONGEST_INSTRUCTIONS = 8_000


class MCPServer(Toolset):
    """An MCP server whose tools an agent may call. The model knows each as `name__tool`.

    Args:
        command: The program and its arguments, for a server over stdio.
        env: Variables for that program. It inherits only a few harmless ones, such as PATH.
        cwd: Its working folder.
        url: The endpoint of a server over streamable HTTP.
        headers: Sent with each request to it.
        only: The tools to keep, by the server's own names. The default is all.
        per_tool: Options for some of the tools, by the server's own names. They win over `options`.
        options: Options for every tool, as on `@tool`.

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
        headers: Mapping[str, str] | None = None,
        only: Sequence[str] | None = None,
        per_tool: Mapping[str, ToolOptions] | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        super().__init__(check_name(name, "An MCP server"))
        owner = f"MCP server {name!r}"
        if len(name) > LONGEST_SERVER_NAME:
            raise ConfigError(f"The name of {owner} is over {LONGEST_SERVER_NAME} characters long.")
        if not all(map(importlib.util.find_spec, ("mcp", "jsonschema"))):
            raise ConfigError(f"{owner} needs an extra: pip install 'endstop[mcp]'")
        self._target: Program | Endpoint
        if command is not None and url is None and headers is None:
            self._target = Program(owner, command, env, cwd)
        elif url is not None and command is None and env is None and cwd is None:
            self._target = Endpoint(owner, url, headers)
        else:
            raise ConfigError(f"Give {owner} either command= (with env= and cwd=) or url= (with headers=).")
        if isinstance(only, str):
            raise ConfigError(f"only= of {owner} is a list of names: only=[{only!r}].")
        self._only = None if only is None else set(only)
        self._options = options
        self._per_tool = dict(per_tool or {})
        for given in (options, *self._per_tool.values()):
            _check_options(name, given)
        self._connection: Connection | None = None
        self._listed: tuple[Offer | None, Sequence[Tool]] = (None, ())

    def __repr__(self) -> str:
        return f"<{self._target}>"

    async def tools(self) -> Sequence[Tool]:
        """Raises `ToolError` if the server can't be reached, and `ConfigError` if a named tool is missing."""
        return await _in_background(self._tools())

    def approvals(self) -> Mapping[str, bool | Predicate]:
        own = {name: options["approval"] for name, options in self._per_tool.items() if "approval" in options}
        return {"*": self._options.get("approval", False)} | own

    def notes(self) -> Notes:
        if (offer := self._listed[0]) is None:
            return Notes()
        heading = f"The MCP server {self.name!r} says this about its tools, whose names begin with {self.name}__:"
        said = clip(offer.instructions.strip(), LONGEST_INSTRUCTIONS)
        warnings = tuple(
            f"The tool {name!r:.100} of {self._target} is left out: {why}."
            for name, why in offer.left_out.items()
            if self._only is None or name in self._only
        )
        return Notes(f"{heading}\n{said}" if said else "", warnings)

    async def close(self) -> None:
        if self._connection:
            await _in_background(self._connection.close())

    async def _tools(self) -> Sequence[Tool]:
        if self._connection is None:
            from endstop.tools.mcp.session import Connection

            self._connection = Connection(self._target)
        offer = await self._connection.offer()
        if self._listed[0] is not offer:
            self._listed = (offer, self._build(self._connection, offer))
        return self._listed[1]

    def _build(self, connection: "Connection", offer: "Offer") -> Sequence[Tool]:
        offered = {listing.name for listing in offer.listings}
        # A misspelt name must not leave the tool that it meant without its approval.
        if missing := {*(self._only or ()), *self._per_tool} - offered - offer.left_out.keys():
            raise ConfigError(f"{self._target} has no tool {min(missing)!r}. It has: {', '.join(sorted(offered))}.")
        tools: dict[str, Tool] = {}
        for listing in sorted(offer.listings, key=lambda listing: listing.name):
            if self._only is None or listing.name in self._only:
                name = _legal_name(self.name, listing.name)
                call = functools.partial(_call, connection, listing.name)
                options = self._options | self._per_tool.get(listing.name, {})
                description = listing.description or listing.title or ""
                tools.setdefault(name, MCPTool(name, description, listing.input_schema, call, **options))
        return tuple(tools.values())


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


def _legal_name(server: str, tool: str) -> str:
    """It depends on no other tool, so it stays the same when the server's list changes."""
    name = f"{server}__{tool}"
    legal = re.sub(r"[^a-zA-Z0-9_-]", "_", name)
    if legal == name and len(name) <= 64:
        return name
    return f"{legal[:55]}_{hashlib.sha256(clean(tool).encode()).hexdigest()[:8]}"


async def _call(connection: "Connection", tool: str, arguments: dict[str, Any]) -> Any:
    return await _in_background(connection.call(tool, arguments))


async def _in_background(work: Coroutine[Any, Any, T]) -> T:
    """Sessions live on a loop of their own, so that callers on any loop can share them."""
    with _starting:
        loop = _background_loop()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


_starting = threading.Lock()


@functools.cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="endstop-mcp", daemon=True).start()
    return loop
