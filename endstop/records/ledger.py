"""The lines of the ledger, one for each request that was sent to a provider. `runs/billing/` has the theory."""

from enum import IntEnum
from hashlib import blake2b
from typing import Literal, NamedTuple, Self

from endstop.records.steps import Account, CallModel, Grade, Summarise
from endstop.records.usage import Usage

# The steps that may send a request.
Billed = CallModel | Summarise | Grade
Purpose = Literal["turn", "summary", "trial", "grade"]


class Source(IntEnum):
    """Where a line's amounts come from. A line replaces only one with a lower number. The numbers are stored."""

    # The run lost the step's worker, and had heard nothing from it.
    GUESS = 10
    # The step, while its request was under way.
    UNDER_WAY = 20
    # The last heartbeat of a worker that was lost.
    HEARTBEAT = 30
    # The step's outcome, in the run's history.
    OUTCOME = 40
    # The step, once its request had ended.
    SETTLED = 50


class Payer(NamedTuple):
    """Whose step sent a request, and what for."""

    uid: str
    run_id: str
    turn: str
    agent: str
    purpose: Purpose
    account: Account

    @classmethod
    def of(cls, step: Billed, account: Account) -> Self:
        return cls(step.run.uid, step.run.id, step.run.turn, step.run.agent, _purpose(step), account)

    def id_of(self, number: int) -> str:
        """The id of a request's row."""
        return blake2b(repr((self.uid, self.account.attempt, number)).encode(), digest_size=12).hexdigest()


class Line(NamedTuple):
    """A step's requests are numbered from 0. With no `usage`, the line says that this one was never sent after all."""

    payer: Payer
    number: int
    sent_at: float
    model: str
    usage: Usage | None
    source: Source

    @property
    def key(self) -> tuple[str, str, int]:
        return self.payer.uid, self.payer.account.attempt, self.number

    @property
    def id(self) -> str:
        return self.payer.id_of(self.number)


def _purpose(step: Billed) -> Purpose:
    if isinstance(step, CallModel):
        return "trial" if step.trial else "turn"
    return "summary" if isinstance(step, Summarise) else "grade"
