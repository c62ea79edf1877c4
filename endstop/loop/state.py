"""All that a run knows. It is plain data, so that continue-as-new can carry it whole.

It is stored with its groups (`groups.py`) flattened, and a field's name is never changed.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from endstop.loop.groups import (
    GROUPS,
    Candidate,
    Chat,
    Clock,
    Conduct,
    Crashes,
    Cuts,
    Doubts,
    Ending,
    Findings,
    Funds,
    Group,
    Journal,
    Losses,
    Mail,
    Omissions,
    OpenItem,
    People,
    Repeats,
    Retries,
    Schemas,
    Spent,
    Team,
    Undoing,
    Window,
)
from endstop.loop.slots import Slot
from endstop.loop.versions import VERSIONS, Version, Words
from endstop.records.budget import Budget
from endstop.records.data import clip, replace
from endstop.records.errors import AgentError
from endstop.records.events import Event, Warned
from endstop.records.messages import Message, UserMessage, found_in
from endstop.records.spec import RunInput, RunKind, Spec, ToolSpec
from endstop.records.steps import Duty, RunRef
from endstop.records.transcript import Note, Transcript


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
    spent: Spent = field(default_factory=Spent)
    funds: Funds = field(default_factory=Funds)
    retries: Retries = field(default_factory=Retries)
    schemas: Schemas = field(default_factory=Schemas)
    doubts: Doubts = field(default_factory=Doubts)
    omissions: Omissions = field(default_factory=Omissions)
    cuts: Cuts = field(default_factory=Cuts)
    losses: Losses = field(default_factory=Losses)
    crashes: Crashes = field(default_factory=Crashes)
    repeats: Repeats = field(default_factory=Repeats)
    window: Window = field(default_factory=Window)
    people: People = field(default_factory=People)
    mail: Mail = field(default_factory=Mail)
    team: Team = field(default_factory=Team)
    chat: Chat = field(default_factory=Chat)
    undoing: Undoing = field(default_factory=Undoing)
    conduct: Conduct = field(default_factory=Conduct)
    findings: Findings = field(default_factory=Findings)
    journal: Journal = field(default_factory=Journal)

    @property
    def rules(self) -> Version:
        return VERSIONS[self.version]

    @property
    def words(self) -> Words:
        return self.rules.words

    @property
    def kind(self) -> RunKind:
        return self.request.kind

    @property
    def now(self) -> float:
        return self.clock.now

    @property
    def budget(self) -> Budget:
        return self.funds.budget_now or self.spec.settings.budget

    @property
    def model(self) -> str:
        return (self.spec.settings.model, *self.spec.settings.fallbacks)[self.retries.fallbacks_used]

    @property
    def found_tools(self) -> tuple[ToolSpec, ...]:
        return self.spec.found(found_in(self.transcript.messages)) if self.spec.deferred else ()

    @property
    def fixed_size(self) -> int:
        """The bytes of a request that no summary makes smaller: the instructions, and the tools that are sent."""
        return self.spec.size + sum(tool.size for tool in self.found_tools)

    @property
    def calls_left(self) -> int:
        return self.budget.max_llm_calls - self.spent.llm_calls

    @property
    def lacks_money(self) -> bool:
        """Whether it waits for a quota to be raised, or to begin anew."""
        return self.retries.retry_at is not None and self.retries.retry_at == self.retries.lacks_money_until

    @property
    def progress(self) -> int:
        """A number that grows whenever the trail changes."""
        return self.journal.cursor + self.conduct.rulings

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

    def is_asked_about(self, call_id: str) -> bool:
        return any(item.pending.call_id == call_id for item in self.people.asks)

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
        may_have_effects = (self.spent.tool_calls or self.kind in ("retry", "fork")) and not self.request.rehearses
        owed: dict[Duty, bool] = {
            "grade": not error and self.spec.grader is not None,
            "remember": not error and self.spec.has_stores,
            "announce": True,
            "undo": bool(error and may_have_effects and self.spec.settings.on_error == "undo"),
            "measure": self.spec.traceparent is not None,
        }
        return replace(self, ending=Ending(error=error, duties=tuple(duty for duty in owed if owed[duty])))
