"""A batch whose money is spent. A run that a quota ended is no result, so it gets no row, and is retried next time."""

from dataclasses import replace
from functools import partial
from typing import Any

from endstop.batch.places import Places
from endstop.client import Client, launcher_of, reader_of
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records import ids
from endstop.records.errors import AgentInternalError, AgentQuotaSpentError
from endstop.records.result import AgentResult
from endstop.runs.handles.handle import RunHandle, outline_of, past_of
from endstop.runs.reading.patience import PASSING, patiently
from endstop.runs.starting import retry_fork
from endstop.runs.starting.options import RunOptions

# How a run that is under a quota says that it couldn't reach the database.
DATABASE_AWAY = "The run is under a quota, and the database"
SPENT = (
    "The quota {name!r} of ${usd:,.10g} is spent until {resets_at:%Y-%m-%d %H:%M} UTC. Run it again then, or "
    "once the cap is raised, as by `endstop quota change {name} --usd DOLLARS`."
)


class StoppedByQuotaError(ConfigError):
    """A quota stopped a batch or an eval. No row was lost, and the same call goes on once there is money."""


class Funds:
    """Once `lack` says why no more can be spent, the batch starts nothing more."""

    def __init__(self, client: Client, places: Places) -> None:
        self.lack = ""
        self._client, self._places = client, places

    async def check(self, options: RunOptions) -> None:
        """Look before the first run starts, so that a batch which is run again too soon starts none."""
        if not (database := reader_of(self._client).database):
            return
        from endstop.quotas import store

        for status in await database.read_if_there(partial(store.statuses, labels=options.get("labels") or {})) or ():
            quota, resets_at = status.quota, status.resets_at
            if quota.when_spent == "end" and resets_at and any(use.is_spent for use in status.used):
                self.lack = SPENT.format(name=quota.name, usd=quota.usd, resets_at=resets_at)

    async def result(self, run: RunHandle[Any], *, had_ended: bool) -> tuple[AgentResult[Any], bool]:
        """Wait for a run's result. If a quota had ended it before this batch began, it is retried, and so on.

        Return the last result with the usage and the duration of them all, and whether that had ended before too.
        """
        result = await self._places.result(run)
        while had_ended and lack_of(result):
            had_ended = await has_ended(again := self._client.get(ids.retry_id(run.id)))
            await patiently(partial(self._retry, run), PASSING)
            later, run = await self._places.result(again), again
            totals = {"usage": result.usage + later.usage, "duration_ms": result.duration_ms + later.duration_ms}
            result = later.model_copy(update=totals)
        self.lack = self.lack or lack_of(result)
        return result, had_ended

    async def _retry(self, run: RunHandle[Any]) -> None:
        """As `RunHandle.retry`, except that an eval goes on paying for its rehearsal."""
        outline = await outline_of(run)
        new = await retry_fork.retry(past_of(run), outline, None, None)
        request = new.request.model_copy(update={"billed_as": outline.request.billed_as})
        await launcher_of(self._client).begin(replace(new, request=request), outline.place)


def lack_of(result: AgentResult[Any]) -> str:
    """If a quota ended the run, return why, and how to go on."""
    match result.error:
        case AgentQuotaSpentError(quota=name, limit=usd, resets_at=resets_at):
            return SPENT.format(name=name, usd=usd, resets_at=resets_at)
        case AgentInternalError(message=message) if message.startswith(DATABASE_AWAY):
            return "It is under a quota, and the database that keeps that gave no answer. Run it again once it is back."
        case _:
            return ""


def with_earlier_tries(run_id: str) -> list[str]:
    """Return the ids of the runs that a row's run retries, oldest first, and then its own."""
    found = [run_id]
    while earlier := ids.undone_or_retried_by(found[0]):
        found.insert(0, earlier)
    return found


async def has_ended(run: RunHandle[Any]) -> bool:
    try:
        return (await patiently(run.status, PASSING)).state == "ended"
    except RunNotFoundError:
        return False
