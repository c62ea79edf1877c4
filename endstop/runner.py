"""`run_agent`: one call, which brings its own worker."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from endstop.agent.config import AgentConfig
from endstop.client import Client
from endstop.exceptions import ConfigError, EndstopError
from endstop.loop.data import digest
from endstop.loop.result import AgentResult
from endstop.runs import launch
from endstop.runs.handle import RunHandle
from endstop.worker import Worker

T = TypeVar("T")

CANCEL_TIMEOUT = 10


async def run_agent(
    agent: AgentConfig[T],
    input: str,
    *,
    id: str | None = None,
    context: Mapping[str, Any] | None = None,
    allowed_tools: Sequence[str] | None = None,
    after: str | None = None,
    client: Client | None = None,
) -> AgentResult[T]:
    """Run `agent` to its end in this process, on the configured server or else on a local one.

    If the process dies, calling this again with the same `id` resumes the run. If the task that awaits it is
    cancelled, so is the run. The other arguments are those of `Client.start`.
    """
    options: dict[str, Any] = {"id": id, "context": context, "allowed_tools": allowed_tools, "after": after}
    async with private_run(agent, input, client=client, **options) as run:
        return await run.result()


@asynccontextmanager
async def private_run(
    agent: AgentConfig[T], input: str, *, id: str | None, client: Client | None, **options: Any
) -> AsyncIterator[RunHandle[T]]:
    """A run and its own worker, on a task queue that is derived from the run's id."""
    if not isinstance(agent, AgentConfig):
        raise ConfigError(f"run_agent takes an AgentConfig, not {agent!r}. Start one by name with Client.start.")
    # Bad input is refused before a server is started for it.
    launch.make_request(agent, input, options.get("context"), options.get("allowed_tools"), options.get("after"))
    id = f"{agent.name}-{uuid.uuid4().hex[:12]}" if id is None else launch.check_id(id)
    temporal = (client or await Client.connect()).temporal
    private = Client(temporal, task_queue=f"endstop-run-{digest(id)}")
    async with Worker(private, [agent]):
        run = private.get(id, agent)
        try:
            yield await private.start(agent, input, id=id, **options)
        except asyncio.CancelledError:
            # No other worker serves this queue, so a run that was left would never end.
            with suppress(EndstopError, TimeoutError):
                async with asyncio.timeout(CANCEL_TIMEOUT):
                    await run.cancel()
                    await run.result()
            raise
