"""All that a run knows. It is plain data, so that continue-as-new can carry it whole."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from endstop.records.budget import Budget
from endstop.records.data import REASON_LIMIT, clip, replace
from endstop.records.errors import AgentError
from endstop.records.events import Event, Warned
from endstop.records.messages import Call, Message, ToolResult, UserMessage
from endstop.records.outcomes import Delegated
from endstop.records.result import Pending
from endstop.records.signals import Approval
from endstop.records.spec import Lineage, RunInput, Spec
from endstop.records.steps import RunRef, Send
from endstop.records.transcript import Note, Transcript
from endstop.records.usage import Usage

MOST_WARNINGS = 20

Duty = Literal["grade", "remember", "announce", "measure"]


@dataclass(frozen=True, kw_only=True)
class Slot:
    """One call of the current turn, on its way to a result. `call` holds the arguments as they now stand."""

    call: Call
    attempt: int = 1
    approved: bool = False
    edited: bool = False
    delegated: Delegated | None = None
    share: Lineage | None = None
    child_ended: bool = False
    unverified: ToolResult | None = None
    result: ToolResult | None = None


@dataclass(frozen=True, kw_only=True)
class OpenItem:
    """Something awaited from a person, here or by the sub-agent `child`. `edit` awaits its validation."""

    pending: Pending
    key: str
    expires_at: float | None = None
    child: str | None = None
    edit: Approval | None = None


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A valid answer. `call` is the terminal call that gave it, unless it was plain text."""

    value: Any
    call: Call | None
    accepted: bool

    @property
    def terminal(self) -> str | None:
        return self.call.name if self.call else None


@dataclass(frozen=True, kw_only=True)
class Ending:
    """The run's end is decided, with `error` or else with the candidate. `duties` are what is left to do."""

    error: AgentError | None
    duties: tuple[Duty, ...]
    interrupt: bool = False
    # After an interrupt, when to stop waiting for the steps in flight.
    give_up_at: float | None = None


@dataclass(frozen=True, kw_only=True)
class State:
    run: RunRef
    request: RunInput
    spec: Spec
    stage: Literal["prepare", "prepare_thoroughly", "inherit", "ready", "failed"] = "prepare"
    lanes: tuple[str, ...] = ()

    # The conversation
    transcript: Transcript = field(default_factory=Transcript)
    notes: tuple[Note, ...] = ()
    slots: tuple[Slot, ...] = ()
    candidate: Candidate | None = None
    output: str = ""
    calls_named: int = 0

    # What is spent. The counts are this run's own, while `usage` includes its sub-agents.
    usage: Usage = field(default_factory=Usage)
    llm_calls: int = 0
    tool_calls: int = 0
    bad_turns: int = 0
    rejections: int = 0
    started_at: float
    now: float
    worked: float = 0
    wrapped_up: bool = False

    # The provider
    fallbacks_used: int = 0
    failures: int = 0
    unstarted: int = 0
    retry_at: float | None = None

    # The guards. `measured` is the bytes and tokens of the last request that the provider counted.
    recent_calls: tuple[tuple[str, str], ...] = ()
    repeat_warnings: int = 0
    measured: tuple[int, int] | None = None
    overflowed: bool = False
    summary_failed: bool = False

    # People. `inbox` is the steering not yet in the transcript, and `unread` all that no model has read.
    paused: bool = False
    inbox: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    asks: tuple[OpenItem, ...] = ()
    settled: tuple[tuple[str, str], ...] = ()
    outbox: tuple[Send, ...] = ()

    # The record. `events` holds only those of the last transition.
    events: tuple[Event, ...] = ()
    cursor: int = 0
    reported: int = 0
    report_due: bool = False
    warnings: tuple[str, ...] = ()
    scores: dict[str, float] = field(default_factory=dict)
    ending: Ending | None = None

    @property
    def budget(self) -> Budget:
        return self.spec.settings.budget

    @property
    def model(self) -> str:
        return (self.spec.settings.model, *self.spec.settings.fallbacks)[self.fallbacks_used]

    @property
    def calls_left(self) -> int:
        return self.budget.max_llm_calls - self.llm_calls

    @property
    def between_steps(self) -> bool:
        """Whether every call has its result, so that a message may join the transcript."""
        return self.stage == "ready" and not (self.slots or self.candidate or "main" in self.lanes)

    def ask(self, id: str) -> OpenItem | None:
        return next((ask for ask in self.asks if ask.pending.id == id), None)

    def log(self, event: Event) -> "State":
        time = datetime.fromtimestamp(self.now, UTC)
        stamped = event.model_copy(update={"cursor": self.cursor + 1, "step": self.llm_calls, "time": time})
        return replace(self, events=(*self.events, stamped), cursor=stamped.cursor, report_due=True)

    def warn(self, *messages: str) -> "State":
        state = self
        for message in (clip(message, REASON_LIMIT) for message in messages):
            kept = tuple(dict.fromkeys((*state.warnings, message)))[:MOST_WARNINGS]
            state = replace(state.log(Warned(message=message)), warnings=kept)
        return state

    def add(self, *messages: Message) -> "State":
        return replace(self, transcript=self.transcript.add(*messages))

    def tell(self, text: str) -> "State":
        """Put the runner's own words in the transcript."""
        return self.add(UserMessage(origin="runner", text=text))

    def end(self, error: AgentError | None) -> "State":
        """Decide how the run ends. The first decision stands."""
        if self.ending:
            return self
        owed: dict[Duty, bool] = {
            "grade": not error and self.spec.grader is not None,
            "remember": not error and self.spec.has_stores,
            "announce": True,
            "measure": self.spec.traceparent is not None,
        }
        return replace(self, ending=Ending(error=error, duties=tuple(duty for duty in owed if owed[duty])))
