"""The journal: everything that happens in a run, in order."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from endstop.records.budget import Budget
from endstop.records.data import Data
from endstop.records.errors import AgentError
from endstop.records.messages import Call, ToolResult, Turn
from endstop.records.models import FailureKind
from endstop.records.result import Pending
from endstop.records.usage import Usage

TurnKind = Literal[
    "answer", "invalid_answer", "ambiguous", "no_answer", "truncated", "calls", "paused", "refused", "summary"
]


class _Event(Data):
    """`cursor` counts a run's events from 1. `step` is how many model calls it had begun."""

    cursor: int = 0
    step: int = 0
    time: datetime = datetime.fromtimestamp(0, UTC)


class RunStarted(_Event):
    type: Literal["run_started"] = "run_started"
    agent: str
    input: str
    model: str
    budget: Budget


class ModelStarted(_Event):
    type: Literal["model_started"] = "model_started"
    model: str


class ModelReplied(_Event):
    """A turn as the model gave it, and how it was classified. `problem` says what was wrong with it."""

    type: Literal["model_replied"] = "model_replied"
    model: str
    turn: Turn
    kind: TurnKind
    problem: str = ""
    usage: Usage
    duration_ms: int


class ModelFailed(_Event):
    """A call that gave no turn. `retry_in` is the seconds until it is tried again, if it is."""

    type: Literal["model_failed"] = "model_failed"
    model: str
    kind: FailureKind | Literal["lost", "cancelled"]
    message: str
    usage: Usage = Usage()
    retry_in: float | None = None


class FellBack(_Event):
    type: Literal["fell_back"] = "fell_back"
    model: str


class ToolStarted(_Event):
    """A call was handed to a worker: again after its approval, and with the next `attempt` after a loss."""

    type: Literal["tool_started"] = "tool_started"
    call: Call
    attempt: int


class SubAgentStarted(_Event):
    type: Literal["sub_agent_started"] = "sub_agent_started"
    call_id: str
    agent: str
    run_id: str


class ToolEnded(_Event):
    """A call got its result. `rewritten` holds the arguments that the policy put in place of the model's."""

    type: Literal["tool_ended"] = "tool_ended"
    result: ToolResult
    duration_ms: int = 0
    rewritten: dict[str, Any] | None = None
    usage: Usage | None = None


class Asked(_Event):
    type: Literal["asked"] = "asked"
    pending: Pending


class Decided(_Event):
    """A pending item was settled. `text` is the answer, or the reason for a denial."""

    type: Literal["decided"] = "decided"
    id: str
    decision: Literal["approved", "denied", "answered", "expired", "withdrawn"]
    by: str = ""
    text: str = ""
    arguments: dict[str, Any] | None = None
    token: str = ""


class Steered(_Event):
    type: Literal["steered"] = "steered"
    text: str
    token: str = ""


class Paused(_Event):
    type: Literal["paused"] = "paused"


class Resumed(_Event):
    type: Literal["resumed"] = "resumed"


class SignalRefused(_Event):
    """A malformed signal, or a decision that was unknown, late or conflicting. It changed nothing."""

    type: Literal["signal_refused"] = "signal_refused"
    signal: str
    reason: str
    token: str = ""


class AnswerRejected(_Event):
    type: Literal["answer_rejected"] = "answer_rejected"
    reason: str


class Compacted(_Event):
    """The transcript was made smaller. What left it stays in the events before this one."""

    type: Literal["compacted"] = "compacted"
    method: Literal["summary", "trim"]
    bytes_before: int
    bytes_after: int


class Warned(_Event):
    """Something went wrong that doesn't end the run, such as a hook that raised."""

    type: Literal["warned"] = "warned"
    message: str


class RunEnded(_Event):
    type: Literal["run_ended"] = "run_ended"
    ending: str
    error: AgentError | None
    usage: Usage


class TextDelta(_Event):
    """Live text of the model, or of the call `call_id`, from character `offset`. It isn't in the journal."""

    type: Literal["text_delta"] = "text_delta"
    text: str
    offset: int
    call_id: str | None = None


class TextReset(_Event):
    """The live text of this step's model call is void, because the call failed. It isn't in the journal."""

    type: Literal["text_reset"] = "text_reset"


Event = Annotated[
    RunStarted
    | ModelStarted
    | ModelReplied
    | ModelFailed
    | FellBack
    | ToolStarted
    | SubAgentStarted
    | ToolEnded
    | Asked
    | Decided
    | Steered
    | Paused
    | Resumed
    | SignalRefused
    | AnswerRejected
    | Compacted
    | Warned
    | RunEnded
    | TextDelta
    | TextReset,
    Field(discriminator="type"),
]


class StepRecord(Data):
    """What a hook receives: the events since its last record."""

    run_id: str
    agent: str
    context: dict[str, Any]
    step: int
    events: tuple[Event, ...]
