"""Where a worker's calls under a quota wait for their reservations. All of them share one transaction at a time."""

import asyncio
import math
import time
import uuid
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from endstop.database import Database
from endstop.quotas import reserving
from endstop.quotas.calls import RENEW_EVERY, Amounts, DatabaseAway, Granted, NoRoom, QuotaCall, Verdict
from endstop.quotas.reserving import Exchange
from endstop.quotas.upkeep import Upkeep

# All in seconds. A transaction costs far more than a row does, so a busy worker's calls gather between two.
GATHER_FOR = 0.05
BUSY_GATHER_FOR = 0.4
# A worker is busy once it has had so many calls under a quota within one second.
BUSY_FROM = 3
# Nothing tells a worker that another's call has ended, so one that has calls waiting looks again this often.
LOOK_EVERY = 0.25
RETRY_AFTER = 1.0
PATIENCE = 10.0
LAST_PATIENCE = 2.0
# A call that has had no verdict for this long says that it waits.
SLOW = 1.0
# After an outage, other workers get this long to renew their leases.
GRACE = 5.0
# A waiting call takes memory and sends heartbeats. So past these numbers, the last in the order go back to their runs.
MOST_WAITING = 1_000
MOST_FOR_ONE_ALLOWANCE = 200
RELEASED_AT_ONCE = 1_000


@dataclass
class _Waiting:
    """The times are by the monotonic clock."""

    amounts: Amounts
    verdict: asyncio.Future[Verdict]
    on_wait: Callable[[NoRoom | DatabaseAway], object]
    leaves_at: float
    for_database: float
    may_be_crowded_out: bool
    away_since: float | None = None


class Gatekeeper:
    """Build it and use it on the worker's event loop."""

    def __init__(self, database: Database, upkeep: Upkeep) -> None:
        self._database, self._upkeep, self._name = database, upkeep, uuid.uuid4().hex
        self._waiting: dict[QuotaCall, _Waiting] = {}
        self._reserved: dict[QuotaCall, tuple[Granted, Amounts]] = {}
        # What the database has yet to hear of: calls that have ended, and by their ids those that were never sent.
        self._ended: dict[QuotaCall, Amounts] = {}
        self._unsent: dict[str, QuotaCall] = {}
        self._has_news = asyncio.Event()
        self._is_in_line = False
        self._arrivals = deque([-math.inf] * BUSY_FROM, maxlen=BUSY_FROM)
        self._renew_at = math.inf
        self._heed_lapses_at: float | None = 0

    def holds(self, labels: Mapping[str, str], fixed: Mapping[str, str] | None) -> bool | None:
        """Whether a run with these labels is under a quota. It is None if this worker has never learnt of them."""
        return None if (book := self._upkeep.book) is None else bool(book.holding(labels, fixed))

    async def reserve(
        self,
        call: QuotaCall,
        on_wait: Callable[[NoRoom | DatabaseAway], object],
        *,
        stay: float,
        for_database: float,
        may_be_crowded_out: bool,
    ) -> Verdict:
        """Wait for at most `stay` seconds, and for the database at most `for_database`. Then call `end` in any case."""
        verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._arrivals.append(now := time.monotonic())
        leaves_at = now + stay
        self._waiting[call] = _Waiting(call.amounts(), verdict, on_wait, leaves_at, for_database, may_be_crowded_out)
        self._has_news.set()
        return await verdict

    def end(self, call: QuotaCall, used: Amounts | None) -> None:
        """With nothing `used`, it was never sent. Otherwise the ledger's line will end its reservation in a moment.

        Until then the reservation stands for it. That is put right if others may wait for it, or if it was too small.
        """
        self._waiting.pop(call, None)
        if call not in self._reserved:
            return
        granted, reserved = self._reserved.pop(call)
        if used is None:
            self._unsent[call.id] = call
        elif granted.is_tight or self._is_in_line or used.nanos > reserved.nanos:
            self._ended[call] = used
        else:
            return
        self._has_news.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        serving = asyncio.create_task(self._serve())
        try:
            yield
        finally:
            serving.cancel()
            if self._unsent or self._is_in_line:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._exchange(), LAST_PATIENCE)

    async def _serve(self) -> None:
        while True:
            wait = self._renew_at - time.monotonic() if self._reserved else None
            if self._waiting or self._unsent or self._is_in_line:
                wait = LOOK_EVERY - GATHER_FOR
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._has_news.wait()
            self._has_news.clear()
            if self._waiting or self._reserved or self._ended or self._unsent or self._is_in_line:
                has_answered = await self._exchange()
                # Calls that wait for room would lose far more than this saves.
                is_busy = time.monotonic() < self._arrivals[0] + 1 and not self._is_in_line
                await asyncio.sleep(RETRY_AFTER if not has_answered else BUSY_GATHER_FOR if is_busy else GATHER_FOR)

    async def _exchange(self) -> bool:
        """Return whether the database answered."""
        began, ended, self._ended = time.monotonic(), self._ended, {}
        waiting = sorted(self._waiting.items(), key=lambda each: (each[0].priority, each[0].since))
        unsent = list(islice(self._unsent.values(), RELEASED_AT_ONCE))
        is_renewing = began >= self._renew_at - BUSY_GATHER_FOR  # That spares it a transaction of its own.
        slow = asyncio.get_running_loop().call_later(SLOW, self._say_database_is_away, [call for call, _ in waiting])
        try:
            renewed = [(call, call.amounts()) for call in self._reserved] if is_renewing else []
            heeds = self._heed_lapses_at is not None and began >= self._heed_lapses_at
            asked = [(call, each.amounts) for call, each in waiting]
            given = Exchange(self._name, asked, [*renewed, *ended.items()], unsent, self._is_in_line, heeds)
            verdicts = None
            while verdicts is None:
                work = partial(reserving.exchange, given=given, quotas=self._upkeep.book)
                verdicts = await self._database.write(work, patience=PATIENCE)
        except Exception as error:
            self._database.complain(error)
            self._ended |= ended
            self._failed([call for call, _ in waiting], began)
            return False
        finally:
            slow.cancel()
        if self._heed_lapses_at is None:
            self._heed_lapses_at = time.monotonic() + GRACE
        if is_renewing or not self._reserved:
            self._renew_at = began + RENEW_EVERY
        for call in unsent:
            self._unsent.pop(call.id, None)
        self._is_in_line = any(isinstance(verdict, NoRoom) for verdict in verdicts)
        ahead: Counter[str | None] = Counter()
        for (call, _), verdict in zip(waiting, verdicts, strict=True):
            self._take(call, verdict, ahead)
        return True

    def _take(self, call: QuotaCall, verdict: Verdict, ahead: Counter[str | None]) -> None:
        """`ahead` counts the calls that go on waiting: for each allowance, and under None for all."""
        waiting = self._waiting.get(call)
        if not waiting or waiting.verdict.done():  # It was interrupted meanwhile.
            if isinstance(verdict, Granted):
                self._unsent[call.id] = call
            return
        if isinstance(verdict, Granted):
            self._reserved[call] = verdict, waiting.amounts
            self._unsent.pop(call.id, None)
        elif isinstance(verdict, NoRoom) and time.monotonic() < waiting.leaves_at:
            is_crowded = ahead[None] >= MOST_WAITING or ahead[verdict.allowance] >= MOST_FOR_ONE_ALLOWANCE
            if not (is_crowded and waiting.may_be_crowded_out):
                ahead.update((None, verdict.allowance))
                waiting.away_since = None
                waiting.on_wait(verdict)
                return
        self._waiting.pop(call).verdict.set_result(verdict)

    def _failed(self, calls: list[QuotaCall], began: float) -> None:
        """The transaction may have been committed all the same, so the next one first takes back what it reserved."""
        self._unsent |= {call.id: call for call in calls}
        self._is_in_line, self._heed_lapses_at, now = True, None, time.monotonic()
        for call in calls:
            if (waiting := self._waiting.get(call)) and not waiting.verdict.done():
                waiting.away_since = waiting.away_since or began
                if now >= min(waiting.away_since + waiting.for_database, waiting.leaves_at):
                    self._waiting.pop(call).verdict.set_result(DatabaseAway(now - waiting.away_since))
        self._say_database_is_away(list(self._waiting))

    def _say_database_is_away(self, calls: list[QuotaCall]) -> None:
        for waiting in filter(None, map(self._waiting.get, calls)):
            waiting.on_wait(DatabaseAway(0))
