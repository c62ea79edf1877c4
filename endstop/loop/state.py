"""All that a run knows. It is plain data, so that continue-as-new can carry it whole.

It is stored with its groups flattened, so a field's name is unique among them all, and is never changed.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from endstop.loop.slots import Slot
from endstop.loop.versions import VERSIONS, Version, Words
from endstop.records.budget import Budget
from endstop.records.data import clip, replace
from endstop.records.effects import OtherRun, Undoable
from endstop.records.errors import AgentError
from endstop.records.events import Event, Warned
from endstop.records.files import FileRef
from endstop.records.messages import Call, Message, UserMessage
from endstop.records.result import AgentResult, OpenWait, Pending
from endstop.records.signals import Approval, ChatMessage
from endstop.records.spec import RunInput, Spec
from endstop.records.steps import Duty, RunRef, Send
from endstop.records.transcript import Note, Transcript
from endstop.records.usage import Usage


@dataclass(frozen=True, kw_only=True)
class OpenItem:
    """Something awaited from a person, here or by the sub-agent `child`. `edit` awaits its validation."""

    pending: Pending
    key: str
    expires_at: float | None = None
    child: str | None = None
    edit: Approval | None = None
    # As in `NeedsPerson`.
    run_with: dict[str, Any] | None = None
    seal: str = ""

    def to_run(self, edited: dict[str, Any] | None) -> dict[str, Any]:
        """The JSON to validate, once a person has approved what was shown, or has `edited` parts of it."""
        shown, stored = self.pending.arguments, self.run_with
        if stored is None or edited is None:
            return next(each for each in (edited, stored, shown) if each is not None)
        unchanged = {key for key, value in edited.items() if key in shown and shown[key] == value}
        return {
            key: stored[key] if key in unchanged else edited[key]
            for key in edited
            if key not in unchanged - stored.keys()
        }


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
class Clock:
    started_at: float
    now: float
    # The time that counts toward `max_duration`.
    worked: float = 0


@dataclass(frozen=True, kw_only=True)
class Spent:
    """The counts are this run's own, while `usage` includes its sub-agents."""

    usage: Usage = field(default_factory=Usage)
    llm_calls: int = 0
    tool_calls: int = 0
    bad_turns: int = 0
    rejections: int = 0
    wrapped_up: bool = False


@dataclass(frozen=True, kw_only=True)
class Retries:
    """How the latest model calls went wrong. The counts are of calls in a row."""

    fallbacks_used: int = 0
    failures: int = 0
    unstarted: int = 0
    lost: int = 0
    retry_at: float | None = None
    # What the next try waits for, and since when the provider has been saying "later".
    waiting_for: str | None = None
    outage_since: float | None = None


@dataclass(frozen=True, kw_only=True)
class Losses:
    """`given_up` has the ids of steps whose outcomes may yet come, and `untold` what the model must hear of them."""

    given_up: tuple[str, ...] = ()
    untold: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Repeats:
    """`recent_calls` holds each call's name, and a digest of its arguments."""

    recent_calls: tuple[tuple[str, str], ...] = ()
    repeat_warnings: int = 0


@dataclass(frozen=True, kw_only=True)
class Window:
    """`measured` is the weight and the tokens of the last request that the provider counted."""

    measured: tuple[int, int] | None = None
    overflowed: bool = False
    summary_failed: bool = False


@dataclass(frozen=True, kw_only=True)
class People:
    """`inbox` is the steering not yet in the transcript, and `unread` all that no model has read."""

    paused: bool = False
    inbox: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    # The files of the messages in `inbox`, each with the index of its message.
    inbox_files: tuple[tuple[int, FileRef], ...] = ()
    asks: tuple[OpenItem, ...] = ()
    settled: tuple[tuple[str, str], ...] = ()
    outbox: tuple[Send, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """What was delivered under `key`. It `is_taken` once a wait has had it."""

    key: str
    text: str
    is_taken: bool = False


@dataclass(frozen=True, kw_only=True)
class Mail:
    """`told` is what a sub-agent last told its parent: its waits, and whether it is idle."""

    arrivals: tuple[Arrival, ...] = ()
    told: tuple[tuple[OpenWait, ...], bool] = ((), False)


@dataclass(frozen=True, kw_only=True)
class Team:
    """`path` names the agents that the run has been handed through, after its first. The last one has it."""

    path: tuple[str, ...] = ()
    handoffs: int = 0
    handing_to: str | None = None


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation's messages. Each goes from `queue`, perhaps by `steering`, to `in_turn` and then `answered`."""

    queue: tuple[ChatMessage, ...] = ()
    # These are in the running turn's inbox.
    steering: tuple[ChatMessage, ...] = ()
    in_turn: tuple[str, ...] = ()
    # Each id, with the cursors that its turn's events come after and go through.
    answered: tuple[tuple[str, int, int], ...] = ()
    # The latest results, by the cursor of their event.
    results: tuple[tuple[int, AgentResult[Any]], ...] = ()
    # The latest ids that were refused, and why.
    refused: tuple[tuple[str, str], ...] = ()
    began_after: int = 0
    # The description of the turn before, until this turn has its own.
    last_spec: Spec | None = None
    total_usage: Usage = field(default_factory=Usage)
    is_closed: bool = False


@dataclass(frozen=True, kw_only=True)
class Undoing:
    """`to_undo` is the rest of a page of effects, and the next page has those before the cursor `undo_before`."""

    to_undo: tuple[Undoable | OtherRun, ...] = ()
    undo_before: int | None = None
    undone: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Journal:
    """`events` holds only those of the last transition. The hooks have had those through cursor `reported`."""

    events: tuple[Event, ...] = ()
    cursor: int = 0
    reported: int = 0
    report_due: bool = False
    warnings: tuple[str, ...] = ()


Group = Clock | Spent | Retries | Losses | Repeats | Window | People | Mail | Team | Chat | Undoing | Journal
GROUPS: dict[type[Group], str] = {
    Clock: "clock",
    Spent: "spent",
    Retries: "retries",
    Losses: "losses",
    Repeats: "repeats",
    Window: "window",
    People: "people",
    Mail: "mail",
    Team: "team",
    Chat: "chat",
    Undoing: "undoing",
    Journal: "journal",
}


@dataclass(frozen=True, kw_only=True)
class State:
    version: int = 1
    run: RunRef
    request: RunInput
    spec: Spec
    stage: Literal["idle", "undoing", "prepare", "prepare_thoroughly", "read_input", "inherit", "ready", "failed"] = (
        "prepare"
    )
    # Whether the task is in the transcript, for a run whose agent is being described anew.
    has_task: bool = False
    lanes: tuple[str, ...] = ()

    transcript: Transcript = field(default_factory=Transcript)
    notes: tuple[Note, ...] = ()
    slots: tuple[Slot, ...] = ()
    calls_named: int = 0

    output: str = ""
    candidate: Candidate | None = None
    scores: dict[str, float] = field(default_factory=dict)
    ending: Ending | None = None

    clock: Clock
    spent: Spent = Spent()
    retries: Retries = Retries()
    losses: Losses = Losses()
    repeats: Repeats = Repeats()
    window: Window = Window()
    people: People = People()
    mail: Mail = Mail()
    team: Team = Team()
    chat: Chat = Chat()
    undoing: Undoing = Undoing()
    journal: Journal = Journal()

    @property
    def rules(self) -> Version:
        return VERSIONS[self.version]

    @property
    def words(self) -> Words:
        return self.rules.words

    @property
    def now(self) -> float:
        return self.clock.now

    @property
    def budget(self) -> Budget:
        return self.spec.settings.budget

    @property
    def model(self) -> str:
        return (self.spec.settings.model, *self.spec.settings.fallbacks)[self.retries.fallbacks_used]

    @property
    def calls_left(self) -> int:
        return self.budget.max_llm_calls - self.spent.llm_calls

    @property
    def between_rounds(self) -> bool:
        """Whether every call has its result, so that a message may join the transcript."""
        return self.stage == "ready" and not (self.slots or self.candidate or "main" in self.lanes)

    def with_(self, *groups: Group) -> "State":
        """With each of these in place of the group of its kind."""
        changes: dict[str, Any] = {GROUPS[type(group)]: group for group in groups}
        return replace(self, **changes)

    def open_item(self, id: str) -> OpenItem | None:
        return next((item for item in self.people.asks if item.pending.id == id), None)

    def brief(self, reason: str) -> str:
        return clip(reason, self.rules.largest_reason)

    def log(self, event: Event) -> "State":
        journal, time = self.journal, datetime.fromtimestamp(self.now, UTC)
        stamped = event.model_copy(update={"cursor": journal.cursor + 1, "step": self.spent.llm_calls, "time": time})
        return self.with_(replace(journal, events=(*journal.events, stamped), cursor=stamped.cursor, report_due=True))

    def warn(self, *messages: str) -> "State":
        state = self
        for message in map(self.brief, messages):
            state = state.log(Warned(message=message))
            kept = tuple(dict.fromkeys((*state.journal.warnings, message)))[: self.rules.most_warnings]
            state = state.with_(replace(state.journal, warnings=kept))
        return state

    def warn_once(self, message: str) -> "State":
        return self if message in self.journal.warnings else self.warn(message)

    def add(self, *messages: Message) -> "State":
        return replace(self, transcript=self.transcript.add(*messages))

    def tell(self, text: str) -> "State":
        """Put the runner's own words in the transcript."""
        return self.add(UserMessage(origin="runner", text=text))

    def end(self, error: AgentError | None) -> "State":
        """Decide how the run ends. The first decision stands."""
        if self.ending:
            return self
        may_have_effects = (self.spent.tool_calls or self.request.resumes) and not self.request.rehearses
        owed: dict[Duty, bool] = {
            "grade": not error and self.spec.grader is not None,
            "remember": not error and self.spec.has_stores,
            "announce": True,
            "undo": bool(error and may_have_effects and self.spec.settings.on_error == "undo"),
            "measure": self.spec.traceparent is not None,
        }
        return replace(self, ending=Ending(error=error, duties=tuple(duty for duty in owed if owed[duty])))
