"""The ledger's rows against the provider's bill.

Nothing in a request names its row. So within a family they are paired by their tokens, and then by their times.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import psycopg

from benchmarks.chaos.books.bill import TRIALS, Charge
from benchmarks.chaos.books.families import family_of
from benchmarks.chaos.timeline import DELIVERY, KILL, KINDS, RESTART, Timeline
from endstop.records.ledger import Source

TOLERANCE = 0.02
# A guessed row has the time at which its step was scheduled. A busy worker may take the step this many seconds later.
LONGEST_QUEUE = 15
LOST = (Source.GUESS, Source.UNDER_WAY, Source.HEARTBEAT)


class Row(NamedTuple):
    run_id: str
    purpose: str
    at: float
    input_tokens: int
    output_tokens: int
    cost_usd: float
    is_estimated: bool
    source: int

    def __str__(self) -> str:
        how = f"{'estimated' if self.is_estimated else 'exact'}, from {Source(self.source).name}"
        return f"{self.run_id} at {self.at:.2f}, of {self.input_tokens} and {self.output_tokens} tokens ({how})"


def read(url: str) -> list[Row]:
    columns = "extract(epoch FROM sent_at)::float, input_tokens, output_tokens, coalesce(cost_usd, 0), is_estimated"
    with psycopg.connect(url) as connection:
        found = connection.execute(f"SELECT run_id, purpose, {columns}, source FROM endstop_ledger ORDER BY sent_at")
        return [Row(*each) for each in found]


@dataclass
class Account:
    """One family's rows and charges. `pair` takes out those that belong together."""

    rows: list[Row] = field(default_factory=list)
    charges: list[Charge] = field(default_factory=list)

    def pair(self, fits: Callable[[Row, Charge], bool]) -> list[tuple[Row, Charge]]:
        """The nearest in time go first."""
        possible = [(row, charge) for row in self.rows for charge in self.charges if fits(row, charge)]
        pairs, taken = [], set[int]()
        for row, charge in sorted(possible, key=lambda pair: abs(pair[0].at - pair[1].at)):
            if taken.isdisjoint(both := (id(row), id(charge))):
                taken.update(both)
                pairs.append((row, charge))
        self.rows = [row for row in self.rows if id(row) not in taken]
        self.charges = [charge for charge in self.charges if id(charge) not in taken]
        return pairs


def check(
    rows: Sequence[Row], bill: Sequence[Charge], timeline: Timeline, counts: Counter[str]
) -> Iterator[tuple[str, str, str]]:
    accounts: defaultdict[str, Account] = defaultdict(Account)
    gaps: defaultdict[str, float] = defaultdict(float)
    for row in rows:
        accounts[family := _family_at_provider(row, bill)].rows.append(row)
        gaps[family] += row.cost_usd
    for charge in bill:
        accounts[charge.family].charges.append(charge)
        gaps[charge.family] -= charge.cost_usd
    counts.update({"requests at the provider": len(bill), "rows": len(rows)})

    for family, account in accounts.items():
        counts["exact"] += len(account.pair(lambda row, charge: not row.is_estimated and _same_tokens(row, charge)))
        for row, charge in account.pair(lambda row, _: not row.is_estimated):
            yield "tokens", family, f"The row {row} isn't the provider's {charge}."
        # A row that may be of no request must not take the request of one that can't be.
        estimated = account.pair(lambda row, _: not _was_lost_at_a_kill(row, timeline)) + account.pair(lambda *_: True)
        counts["estimated"] += len(estimated)
        counts["input tokens estimated"] += sum(row.input_tokens for row, _ in estimated)
        counts["input tokens billed for those"] += sum(charge.input_tokens for _, charge in estimated)
        for charge in account.charges:
            yield "ledger", family, f"No row is for {charge}."
        for row in account.rows:
            if _was_lost_at_a_kill(row, timeline):
                counts["lost at a kill, and never sent"] += 1
            else:
                faults = [each.kind for each in timeline.between(row.at - DELIVERY, row.at + LONGEST_QUEUE, *KINDS)]
                yield "ledger", family, f"The provider had no request for the row {row}. Faults then: {faults}."

    ours, theirs = sum(row.cost_usd for row in rows), sum(charge.cost_usd for charge in bill)
    counts.update({"microdollars in the ledger": round(1e6 * ours), "microdollars billed": round(1e6 * theirs)})
    if abs(ours - theirs) > TOLERANCE * theirs:
        worst = max(gaps, key=lambda family: abs(gaps[family]))
        yield "bill", worst, f"The ledger has ${ours:.4f} and the bill ${theirs:.4f}, by ${gaps[worst]:.4f} for this."


def _family_at_provider(row: Row, bill: Sequence[Charge]) -> str:
    """A trial sends only a part of a request, and the provider can tell whose it is only if that part says so."""
    own = family_of(row.run_id)
    if row.purpose != "trial":
        return own
    possible = (charge for charge in bill if charge.family in (own, TRIALS))
    nearest = min(possible, key=lambda charge: abs(charge.at - row.at), default=None)
    return nearest.family if nearest else TRIALS


def _same_tokens(row: Row, charge: Charge) -> bool:
    return (row.input_tokens, row.output_tokens) == (charge.input_tokens, charge.output_tokens)


def _was_lost_at_a_kill(row: Row, timeline: Timeline) -> bool:
    """The server may give a step to a worker that has just been killed, or be killed itself as it hands one over."""
    kills = timeline.between(row.at - DELIVERY, row.at + LONGEST_QUEUE, KILL, RESTART)
    return row.is_estimated and row.source in LOST and bool(kills)
