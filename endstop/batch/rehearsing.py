"""A row that rehearses a past run or turn. Each function raises `RunNotFoundError` if the original has gone."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from endstop.agent.config import AgentConfig
from endstop.batch.funds import with_earlier_tries
from endstop.batch.parts import PastRun
from endstop.client import Client, launcher_of, reader_of
from endstop.exceptions import RunNotFoundError
from endstop.runs.handles.conversation import run_or_turn
from endstop.runs.handles.handle import outline_of
from endstop.runs.reading.past import Outline, Past
from endstop.runs.reading.patience import PASSING, patiently
from endstop.runs.starting import priority, retry_fork


async def outline(client: Client, past: PastRun) -> Outline:
    """Return the original, or raise a `ControlError` if it is of a kind that can't be forked."""
    found = await outline_of(run_or_turn(client.get(past.run), past.message_id))
    if past.uid not in (None, found.run.uid):
        raise RunNotFoundError(f"Run {past.run!r} has gone, and its id is now another run's.")
    retry_fork.check_top_level(found, "forked")
    return found


async def start(client: Client, past: PastRun, agent: AgentConfig[Any], id: str, labels: Mapping[str, str]) -> None:
    original = await outline(client, past)
    new = await retry_fork.rehearsal(Past(reader_of(client)), original, past.step, agent, id, labels)
    await launcher_of(client).begin(new, original.place.model_copy(update={"priority": priority.BATCH}))


async def check_original(client: Client, past: PastRun, fork_id: str) -> None:
    """If the original went while its rehearsal ran, delete that too: the deletion may have been too early to see it."""
    try:
        await patiently(partial(reader_of(client).describe, past.run), PASSING)
    except RunNotFoundError:
        for id in reversed(with_earlier_tries(fork_id)):
            with suppress(RunNotFoundError):
                await client.delete(id)
        raise
