"""What a batch or an eval says of its runs that wait."""

from typing import TYPE_CHECKING

from endstop.cli.display.output import note
from endstop.records.result import RunState

if TYPE_CHECKING:
    from endstop.batch import Receipt

MOST_NAMED = 20
REASONS: dict[RunState, str] = {
    "needs_approval": "waits for a person. See `endstop approve --help`.",
    "needs_input": "waits for a person. See `endstop answer --help`.",
    "paused": "is paused.",
    "waiting": "sleeps, or waits for a delivery.",
}


class WaitingNotes:
    """Names the first few such runs, each once."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._quotas: set[str] = set()
        self._has_said_full = False

    def show(self, receipt: "Receipt") -> None:
        from endstop.batch.places import MOST_WAITING

        waiting = receipt.waiting
        for reason in set(receipt.lacking_money.values()) - self._quotas:
            self._quotas.add(reason)
            note(f"Runs wait for money, and keep their places. {reason} See `endstop quota --help`.")
        for id, state in waiting.items():
            if len(self._named) < MOST_NAMED and id not in self._named and id not in receipt.lacking_money:
                self._named.add(id)
                note(f"Run {id} {REASONS[state]}")
                if len(self._named) == MOST_NAMED:
                    note("Further runs that wait aren't named. `endstop inbox` has those that wait for a person.")
        if len(waiting) >= MOST_WAITING and not self._has_said_full:
            self._has_said_full = True
            note(f"{len(waiting):,} runs are waiting, so no more start until some of them go on.")
