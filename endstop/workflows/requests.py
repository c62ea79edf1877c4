"""What an execution's history says of the requests that its steps sent, as lines for the ledger.

Only a replay and a worker with a database keep this. It changes no decision, so it serves every version of the loop.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from endstop.loop import estimates
from endstop.loop.state import State
from endstop.records import ids
from endstop.records.ledger import Billed, Line, Payer, Source
from endstop.records.outcomes import Done, Failed, Lost, MayHaveSent, Outcome, Replied, usage_of
from endstop.records.steps import Account
from endstop.records.usage import Usage


def account_of(state: State, step: Billed, activity_id: str | None) -> Account:
    """Version 1 of the loop doesn't name its activities, but sends a step only once at any point of its journal."""
    attempt, top_id = activity_id or f"{step.activity} {state.journal.cursor}", state.run.id
    top_agent = state.request.agent
    if parent := state.request.parent:
        top_agent = next(iter(parent.ancestors), parent.key).partition("/")[0].partition("+")[0]
        # A sub-agent's key has a part for each run above it, and a handoff's part begins with ">".
        for part in parent.key.split("/")[1:]:
            top_id = top_id if part.startswith(">") else ids.id_above(top_id) or top_id
    return Account(
        attempt=attempt,
        labels=state.request.billed_labels,
        fixed_labels=state.request.billed_fixed_labels,
        top_id="" if top_id == state.run.id else top_id,
        top_agent="" if top_agent == state.run.agent else top_agent,
        is_under_quota=state.spec.tuning.is_under_quota,
    )


class Attempt(NamedTuple):
    """An activity of a step that may send requests, and the state in which that step began."""

    payer: Payer
    step: Billed
    state: State
    scheduled_at: float

    def lines(self, outcome: Outcome) -> list[Line]:
        if isinstance(outcome, MayHaveSent) and outcome.sent is not None:
            times, usage, source = outcome.sent, usage_of(outcome), Source.OUTCOME
        elif isinstance(outcome, Lost):
            times = outcome.so_far.sent if outcome.so_far else (self.scheduled_at,)
            usage = estimates.of_lost(self.state, self.step, outcome)
            source = Source.HEARTBEAT if outcome.so_far else Source.GUESS
        else:
            times = (self.scheduled_at,) if _was_sent(outcome) else ()
            usage, source = self._as_a_release_told(outcome), Source.OUTCOME
        model = estimates.model_of(self.state, self.step)
        # A step goes on to another request only after a refusal, which costs nothing.
        lines = [Line(self.payer, number, at, model, Usage(), source) for number, at in enumerate(times)]
        if not lines:
            return [Line(self.payer, 0, self.scheduled_at, model, None, source)]
        return [*lines[:-1], lines[-1]._replace(usage=usage)]

    def _as_a_release_told(self, outcome: Outcome) -> Usage:
        """0.1.0 never estimated a call, and 0.2.0 did so only under a cap."""
        usage = usage_of(outcome)
        if isinstance(outcome, Replied | Failed) and outcome.estimated:
            return usage.model_copy(update={"estimated_calls": 1})
        if isinstance(outcome, Replied) and not usage.total_tokens:
            turn = outcome.reply.turn
            text = "".join([turn.text, *(call.arguments for call in turn.calls)])
            return estimates.guess(self.state, self.step, usage, text)
        if isinstance(outcome, Failed) and (outcome.kind == "cancelled" or outcome.text or usage.total_tokens):
            return estimates.guess(self.state, self.step, usage, outcome.text)
        return usage


@dataclass
class Requests:
    """The workflow writes here while the archive reads from another thread, so each value is replaced whole."""

    # The cursor of the run's latest event.
    cursor: int = 0
    # By the name of each attempt: its lines, with the cursor at which they last changed.
    _lines: dict[str, tuple[int, list[Line]]] = field(default_factory=dict)
    # The attempts whose workers haven't given an outcome.
    _open: dict[str, Attempt] = field(default_factory=dict)

    def begin(self, attempt: Attempt) -> None:
        self._open[attempt.payer.account.attempt] = attempt

    def end(self, name: str, outcome: Outcome) -> None:
        """An attempt that was taken for lost may end once more, if its worker was only silent."""
        if attempt := self._open.get(name):
            self._lines[name] = self.cursor, attempt.lines(outcome)
            if not (isinstance(outcome, Lost) and outcome.step_id):
                del self._open[name]

    def since(self, cursor: int) -> list[Line]:
        return [line for changed_at, lines in list(self._lines.values()) if changed_at >= cursor for line in lines]

    def if_lost(self, name: str) -> list[Line]:
        """The lines of an attempt that a worker had taken when the execution closed."""
        attempt = None if name in self._lines else self._open.get(name)
        return attempt.lines(Lost(reason="")) if attempt else []


def _was_sent(outcome: Outcome) -> bool:
    """For an outcome that doesn't say: the workflow's own, or that of a worker of 0.2.0 or earlier."""
    if isinstance(outcome, Failed):
        return outcome.kind != "config"
    return isinstance(outcome, Replied) or (isinstance(outcome, Done) and outcome.usage.llm_calls > 0)
