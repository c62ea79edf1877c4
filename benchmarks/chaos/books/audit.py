"""Waiting for the database to catch up, and then making its checks."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import psycopg
from temporalio.client import WorkflowExecution

from benchmarks.chaos.books import archive, ledger, telling
from benchmarks.chaos.books.bill import Charge
from benchmarks.chaos.books.families import family_of, number_of
from benchmarks.chaos.timeline import Timeline
from benchmarks.support.report import progress
from endstop import Client
from tests.support import databases
from tests.support.postgres import Postgres
from tests.support.receiver import Receiver

PROMISES = {
    "ledger": "the ledger has one row for each request",
    "tokens": "each row that isn't estimated has the provider's tokens",
    "bill": f"the ledger's total is within {ledger.TOLERANCE:.0%} of the bill",
    "told": "each ending, asking and settling reached the receiver",
    "signed": "every signature verifies",
    "archive": "each run and turn reads from the archive as from its history",
    "sealed": "no text of an encrypted run is in a dump",
    "deleted": "no text or id of a deleted run is in a dump",
}
COMPLETE = "SELECT id FROM endstop_executions WHERE snapshot IS NOT NULL"
UNDELIVERED = "SELECT count(*) FROM endstop_notifications WHERE due_at IS NOT NULL"
# The listing follows the runs, and a worker gathers its ledger's rows for a second.
QUIET_LOOKS = 3


@dataclass
class Audit:
    """Of these `families`. Those that are `doomed` are deleted in the end."""

    client: Client
    postgres: Postgres
    families: Collection[str]
    doomed: Collection[str]
    violations: list[tuple[str, str, str]] = field(default_factory=list)
    counts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    _executions: list[WorkflowExecution] = field(default_factory=list)

    async def wait_for_database(self, patience: float) -> None:
        """Until it has every execution and has delivered all. What it then lacks is for the checks to find."""
        began, quiet = time.monotonic(), 0
        with psycopg.connect(str(self.client.database), autocommit=True) as connection:
            while quiet < QUIET_LOOKS and time.monotonic() < began + patience:
                await asyncio.sleep(1)
                complete = {id for (id,) in connection.execute(COMPLETE)}
                is_busy = connection.execute(UNDELIVERED).fetchone() != (0,)
                if not (self._executions and is_busy):
                    listed = self.client.temporal.list_workflows()
                    self._executions = [each async for each in listed if family_of(each.id) in self.families]
                lacking = {each.id for each in self._executions if each.run_id not in complete}
                quiet = 0 if is_busy or lacking else quiet + 1
        self.counts["archive"]["seconds to catch up"] = seconds = round(time.monotonic() - began)
        progress(f"After {seconds} s the database lacks {sorted(lacking) or 'nothing'}")

    async def check(self, bill: Sequence[Charge], receiver: Receiver, timeline: Timeline) -> None:
        url, counts, found = str(self.client.database), self.counts, self.violations
        found += ledger.check(ledger.read(url), bill, timeline, counts["ledger"])

        still_open = {each.id for each in self._executions if not each.close_time}
        found += [("hung", family_of(id), f"{id} was still open after the storm.") for id in still_open]
        closed = [each for each in self._executions if each.id not in still_open]
        before = await archive.read_all(databases.without_database(self.client), {each.id for each in closed})
        for id in [id for id, run in before.items() if "fault" in run]:
            found.append(("archive", family_of(id), f"The history of {id} can't be read: {before.pop(id)['fault']}"))
        parts = {each.id for each in closed if each.parent_id}
        found += telling.check(receiver, before, parts, counts["notifications"])

        # Half of the deletions find a history, and half only the archive.
        early = {family for family in self.doomed if number_of(family) % 2}
        await archive.for_each(early, self.client.delete)
        await archive.delete_histories(self.client, [each for each in closed if family_of(each.id) not in early])
        after = await archive.read_all(self.client, [id for id in before if family_of(id) not in early])
        for id, run in after.items():
            counts["archive"].update(runs=1, turns=sum(name.startswith("turn ") for name in run))
            if run != before[id]:
                found.append(("archive", family_of(id), f"Of {id}, {archive.difference(before[id], run)}"))

        await archive.for_each(set(self.doomed) - early, self.client.delete)
        dump = databases.dump(url, self.postgres)
        found += archive.check_dump(dump, self.families, self.doomed, counts["families in the dump"])
