"""The journal: everything that happens in a run, in order."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import Field

from endstop.records.budget import Budget
from endstop.records.data import Data, added
from endstop.records.effects import EffectState
from endstop.records.errors import AgentError
from endstop.records.files import FileRef
from endstop.records.findings import ProviderCall
from endstop.records.messages import Call, ToolResult, Turn
from endstop.records.models import FailureKind
from endstop.records.result import AgentResult, GivenDecision, OpenWait, Pending
from endstop.records.usage import Usage

TurnKind = Literal[
    "answer", "invalid_answer", "ambiguous", "no_answer", "truncated", "calls", "paused", "refused", "summary"
]


class _Event(Data):
    """`cursor` counts a run's events from 1. `step` is the number of model calls that the run had begun."""

    cursor: int = 0
    step: int = 0
    time: datetime = datetime.fromtimestamp(0, UTC)


class RunStarted(_Event):
    """The run began, with this agent, input, model and budget. Very long `instructions` are cut here.

    A retry has `retry_of`. A fork has `fork_of`, and `fork_step`, the model call that it makes anew. If
    either comes from a conversation's turn, `of_message` is that turn's message, and its events come after `of_cursor`.
    """

    type: Literal["run_started"] = "run_started"
    agent: str
    input: str
    model: str
    budget: Budget
    files: tuple[FileRef, ...] = added(())
    instructions: str = added("")
    retry_of: str | None = added(None)
    fork_of: str | None = added(None)
    fork_step: int | None = added(None)
    of_message: str = added("")
    of_cursor: int = added(0)
    is_rehearsal: bool = added(False)


class ModelStarted(_Event):
    """A model call began."""

    type: Literal["model_started"] = "model_started"
    model: str


class ModelReplied(_Event):
    """A turn as the model gave it, and how it was classified. `problem` says what was wrong with it.

    Text that `is_draft` isn't for the user as it stands: the agent has a text protocol, or an `accept`.
    """

    type: Literal["model_replied"] = "model_replied"
    model: str
    turn: Turn
    kind: TurnKind
    problem: str = ""
    usage: Usage
    duration_ms: int
    is_draft: bool = added(False)


class ModelFailed(_Event):
    """A call that gave no turn. `retry_in` is the seconds until it is tried again, if it is.

    `provider_calls` are those that the provider had run, or begun, by then. If it `was_replying`, it was cancelled in
    the middle of text that was no draft, and so that its user may read.
    """

    type: Literal["model_failed"] = "model_failed"
    model: str
    kind: FailureKind | Literal["lost", "cancelled"]
    message: str
    usage: Usage = Usage()
    retry_in: float | None = None
    provider_calls: tuple[ProviderCall, ...] = added(())
    was_replying: bool = added(False)


class TrialEnded(_Event):
    """`model` didn't take a request, and was sent a part of it to find out why. The reply is thrown away.

    `was_taken` is None if its answer, such as a rate limit, said nothing of that.
    """

    type: Literal["trial_ended"] = "trial_ended"
    model: str
    was_taken: bool | None
    usage: Usage


class FellBack(_Event):
    """`model` took over: the next of the agent's `fallbacks`, or an earlier model whose refusal has been mended."""

    type: Literal["fell_back"] = "fell_back"
    model: str


class ToolStarted(_Event):
    """A call was handed to a worker. This repeats after an approval, and with the next `attempt` if it was lost.

    A call that is `read_only` has no effect. One that can be undone has the `undo_key` by which its code is found.
    """

    type: Literal["tool_started"] = "tool_started"
    call: Call
    attempt: int
    read_only: bool = added(False)
    undo_key: str = added("")


class SubAgentStarted(_Event):
    """The call `call_id` started a sub-agent. Its own events can be followed by `run_id`."""

    type: Literal["sub_agent_started"] = "sub_agent_started"
    call_id: str
    agent: str
    run_id: str


class ToolEnded(_Event):
    """A call got its result. `rewritten` holds the arguments that the policy put in place of the model's.

    For a tool with an `undo`, `value` is the JSON of what it returned, or empty if that was too large to keep.
    A call `is_rehearsed` if a fork only pretended to make it: it got the original's result or none, or skipped a sleep.
    """

    type: Literal["tool_ended"] = "tool_ended"
    result: ToolResult
    duration_ms: int = 0
    rewritten: dict[str, Any] | None = None
    usage: Usage | None = None
    value: str | None = added(None)
    is_rehearsed: bool = added(False)


class LateResult(_Event):
    """The real result of a call that had ended as `outcome_unknown`, from a worker that was only silent.

    The model is told before its next call, if there is one.
    """

    type: Literal["late_result"] = "late_result"
    result: ToolResult
    rewritten: dict[str, Any] | None = added(None)
    value: str | None = added(None)


class WaitStarted(_Event):
    """A call began to sleep, or to wait for a delivery. Its `tool_ended` tells how that went."""

    type: Literal["wait_started"] = "wait_started"
    wait: OpenWait
    rewritten: dict[str, Any] | None = added(None)


class Delivered(_Event):
    """Something was delivered under `key`. If it `is_repeat`, the first delivery stands."""

    type: Literal["delivered"] = "delivered"
    key: str
    token: str = ""
    is_repeat: bool = False


class HandedOff(_Event):
    """The agent `previous` passed the run to `agent`."""

    type: Literal["handed_off"] = "handed_off"
    agent: str
    previous: str


class MessageReceived(_Event):
    """A conversation accepted the message `id`. A long `text` is cut here."""

    type: Literal["message_received"] = "message_received"
    id: str
    text: str
    when_busy: Literal["queue", "steer", "interrupt"]


class TurnStarted(_Event):
    """A conversation began to answer the message `id`. The events of a run follow."""

    type: Literal["turn_started"] = "turn_started"
    id: str


class TurnEnded(_Event):
    """A conversation's turn is over, and `result` answers the messages `ids`."""

    type: Literal["turn_ended"] = "turn_ended"
    ids: tuple[str, ...]
    result: AgentResult[Any]


class UndoStarted(_Event):
    """In the run that undoes another: the undo of that run's call `call_id` was handed to a worker."""

    type: Literal["undo_started"] = "undo_started"
    call_id: str
    tool: str


class UndoEnded(_Event):
    """In the run that undoes another: the call `call_id` now has this `state`.

    `may_have_run` is false if the tool's `undo` was never called, and None if release 0.2.0 didn't record that.
    """

    type: Literal["undo_ended"] = "undo_ended"
    call_id: str
    tool: str
    state: EffectState
    detail: str = ""
    may_have_run: bool | None = added(None)


class Asked(_Event):
    """The run began to wait for a person to decide on `pending`."""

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

    @property
    def given(self) -> GivenDecision | None:
        """What a person decided, or None if the item expired or was withdrawn."""
        if self.decision == "expired" or self.decision == "withdrawn":
            return None
        return GivenDecision(decision=self.decision, by=self.by, text=self.text, arguments=self.arguments)


class ApprovalUnused(_Event):
    """The item `id` was approved, but its call didn't run on that approval. `by` and `token` are the approver's.

    A policy may have denied the call after all, the run may have ended first, or the call is being asked about again.
    """

    type: Literal["approval_unused"] = "approval_unused"
    id: str
    reason: str
    by: str = ""
    token: str = ""


class Steered(_Event):
    """The run received a steering message for the model's next call. `id` is the one that its sender gave it.

    If that is a conversation's message, which joined the running turn, `message_id` is its id.
    """

    type: Literal["steered"] = "steered"
    text: str
    token: str = ""
    files: tuple[FileRef, ...] = added(())
    id: str | None = added(None)
    message_id: str = added("")


class Paused(_Event):
    """The run was paused. What is in flight goes on, and nothing new starts."""

    type: Literal["paused"] = "paused"


class Resumed(_Event):
    """A paused run was resumed."""

    type: Literal["resumed"] = "resumed"


class SignalRefused(_Event):
    """A malformed signal, or a decision that was unknown, late or conflicting. It changed nothing.

    With `is_repeat`, it was a steering message that had already been accepted under its id, so all is well.
    """

    type: Literal["signal_refused"] = "signal_refused"
    signal: str
    reason: str
    token: str = ""
    is_repeat: bool = added(False)


class AnswerRejected(_Event):
    """`accept`, or the person it asked, rejected an answer."""

    type: Literal["answer_rejected"] = "answer_rejected"
    reason: str


class Compacted(_Event):
    """The transcript was made smaller. What left it stays in the events before this one."""

    type: Literal["compacted"] = "compacted"
    method: Literal["summary", "trim", "files"]
    bytes_before: int
    bytes_after: int


class Warned(_Event):
    """Something went wrong that doesn't end the run, such as a hook that raised."""

    type: Literal["warned"] = "warned"
    message: str


class RunEnded(_Event):
    """The run ended. `ending` is "success" or the category of `error`."""

    type: Literal["run_ended"] = "run_ended"
    ending: str
    error: AgentError | None
    usage: Usage


class TextDelta(_Event):
    """Live text of the model, or of the call `call_id`, from character `offset`. It isn't in the journal.

    `is_draft` is as in `ModelReplied`.
    """

    type: Literal["text_delta"] = "text_delta"
    text: str
    offset: int
    call_id: str | None = None
    is_draft: bool = added(False)


class AnswerDelta(_Event):
    """The JSON of a typed answer, while it is written for `terminal`. It isn't validated yet, or in the journal.

    `text` takes the place of all from character `offset` on, so an offset of 0 begins anew.
    It `is_draft` if the agent has an `accept`, which may yet send it back, or if it has turned out to be no answer.
    """

    type: Literal["answer_delta"] = "answer_delta"
    text: str
    offset: int
    terminal: str
    is_draft: bool = added(False)


class ReasoningDelta(_Event):
    """The model's reasoning while it is written, from character `offset`. It isn't in the journal.

    It is no part of the reply's text, and a customer is never shown it. `Turn.reasoning` has what is kept of it.
    """

    type: Literal["reasoning_delta"] = "reasoning_delta"
    text: str
    offset: int


class TextReset(_Event):
    """The current model call failed, so discard its live text, answer and reasoning. It isn't in the journal."""

    type: Literal["text_reset"] = "text_reset"


Event = Annotated[
    RunStarted
    | ModelStarted
    | ModelReplied
    | ModelFailed
    | TrialEnded
    | FellBack
    | ToolStarted
    | SubAgentStarted
    | ToolEnded
    | LateResult
    | WaitStarted
    | Delivered
    | HandedOff
    | MessageReceived
    | TurnStarted
    | TurnEnded
    | UndoStarted
    | UndoEnded
    | Asked
    | Decided
    | ApprovalUnused
    | Steered
    | Paused
    | Resumed
    | SignalRefused
    | AnswerRejected
    | Compacted
    | Warned
    | RunEnded
    | TextDelta
    | AnswerDelta
    | ReasoningDelta
    | TextReset,
    Field(discriminator="type"),
]


# What only a watcher gets. Such an event has the cursor of the journal's event before it.
Delta = TextDelta | AnswerDelta | ReasoningDelta
Live = Delta | TextReset


class StepRecord(Data):
    """What a hook receives: the events since its last record. `step` is the number of model calls begun."""

    run_id: str
    agent: str
    context: dict[str, Any]
    step: int
    events: tuple[Event, ...]
