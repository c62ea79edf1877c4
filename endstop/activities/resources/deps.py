"""`deps`: what an agent's code shares on one worker, such as a pool. It never enters a history."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from endstop.activities.usercode.running import describe
from endstop.agent.registry import Registry
from endstop.exceptions import ConfigError


class Deps:
    """The open `deps` of a worker's agents. Agents whose `deps` is the same function share one value."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._values: dict[Callable[[], Any], Any] = {}

    def of(self, key: str) -> Any:
        """The deps of the agent with this key. A sub-agent with none has those of the nearest agent above it."""
        while key:
            if (agent := self._registry.get(key)) and agent.deps:
                return self._values[agent.deps]
            key = key.rpartition("/")[0]
        return None

    def bind(self, key: str, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """`function` with its arguments, and with `deps` if it has a further parameter of that name."""
        call, deps = partial(function, *arguments), self.of(key)
        with suppress(ValueError):  # A built-in may have no signature.
            wanted = inspect.signature(call).parameters.get("deps")
            if wanted and (deps is not None or wanted.default is wanted.empty):
                return partial(call, deps=deps)
        return call

    @asynccontextmanager
    async def entered(self, user_loop: asyncio.AbstractEventLoop) -> AsyncIterator[None]:
        """One task on the user's loop both enters and leaves them, as many context managers need."""
        if not self._registry.deps:
            yield
            return
        is_open, is_over = Future[None](), Future[None]()
        holding = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._hold(is_open, is_over), user_loop))
        try:
            await asyncio.wait([holding, asyncio.wrap_future(is_open)], return_when=asyncio.FIRST_COMPLETED)
            if not holding.done():
                yield
        finally:
            is_over.set_result(None)
            await holding

    async def _hold(self, is_open: Future[None], is_over: Future[None]) -> None:
        async with AsyncExitStack() as stack:
            for function, agent in self._registry.deps.items():
                try:
                    self._values[function] = await stack.enter_async_context(function())
                except Exception as error:
                    raise ConfigError(f"The deps of agent {agent!r} can't be opened. {describe(error)}") from error
            is_open.set_result(None)
            await asyncio.shield(asyncio.wrap_future(is_over))
