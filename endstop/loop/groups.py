"""The parts of a run's state. They are stored flattened, so a field's name is unique among them all."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from endstop.loop.slots import Lock
from endstop.records.budget import Budget, Limit
from endstop.records.effects import OtherRun, Undoable
from endstop.records.errors import AgentError
from endstop.records.events import Decided, Event
from endstop.records.files import FileRef
from endstop.records.findings import Citation
from endstop.records.messages import Call, LaterMessage, Message, Turn, UserMessage
from endstop.records.result import AgentResult, CutShort, OpenWait, Pending
from endstop.records.signals import Approval, ChatMessage, FailedTurn, Need, RetryTurn
from endstop.records.spec import RunInput, Spec
from endstop.records.steps import Duty, RunHooks, RunRef, Send, WaitCause
from endstop.records.trail import TrailCall
from endstop.records.usage import Usage


@dataclass(frozen=True, kw_only=True)
class OpenItem:
    """Something awaited from a person, here or by the sub-agent `child`. `edit` awaits its validation."""

    pending: Pending
    key: str
    asked_at: float | None = None
    expires_at: float | None = None
    child: str | None = None
    # The id that the sub-agent relayed, if its version is too old to name an asking and this run had to.
    relayed_as: str | None = None
    edit: Approval | None = None
    # See `decisions.py` for these. `proposal` awaits its verdict, and it or `edit` may have come `from_child`.
    child_defers: bool = False
    proposal: Decided | None = None
    from_child: bool = False
    is_overdue: bool = False
    # As in `NeedsPerson`.
    run_with: dict[str, Any] | None = None
    seal: str = ""

    @property
    def shown(self) -> Pending:
        """The item as it now stands, for a reader."""
        waiting = self.edit.event if self.edit else self.proposal
        expires_at = datetime.fromtimestamp(self.expires_at, UTC) if self.expires_at else self.pending.expires_at
        return self.pending.model_copy(update={"decision": waiting and waiting.given, "expires_at": expires_at})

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
    citations: tuple[Citation, ...] = ()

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
    # How much of that the clock's last move added.
    last_worked: float = 0


@dataclass(frozen=True, kw_only=True)
class Spent:
    """The counts are this run's own, while `usage` includes its sub-agents. `delegated` is their part."""

    usage: Usage = field(default_factory=Usage)
    delegated: Usage = field(default_factory=Usage)
    llm_calls: int = 0
    tool_calls: int = 0
    bad_turns: int = 0
    rejections: int = 0
    wrapped_up: bool = False


@dataclass(frozen=True, kw_only=True)
class Funds:
    """How the budget has changed since the run or the turn began, and what is held for lack of it: see `funding.py`."""

    # A sub-agent's own limits at its start, since its spec has only what its share left of them.
    first_budget: Budget | None = None
    # The run's own limits as a person has raised them, and those within its share. With None, they are the spec's.
    own_budget: Budget | None = None
    budget_now: Budget | None = None
    is_held: bool = False
    # The slots have yet to be counted, and none may start.
    holds_batch: bool = False
    # The limits that a person would not raise, and those of its share that its parent would not.
    denied: tuple[Limit, ...] = ()
    withheld: tuple[Limit, ...] = ()
    # What a sub-agent has told its parent and awaits an answer to, and how many answers it has had.
    need: Need | None = None
    grants: int = 0
    # How much of the trail is of a conversation's earlier turns.
    calls_before: int = 0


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
    # Under a rate limit: the call's place in the queue, the seconds that it has waited, and how often it was refused.
    queued_since: float | None = None
    queued_for: float = 0
    refusals: int = 0
    # The seconds between the last try and the next, and why, if it is for the provider's sake.
    backoff: float = 0
    backoff_cause: WaitCause = ""
    # Under a quota: the `retry_at` of a wait for more money, whether news of more has come before that wait began, and
    # the seconds for which the database has been away. See `quota_waits.py`.
    lacks_money_until: float | None = None
    is_woken: bool = False
    database_away_for: float = 0
    # The call is being tried without `strict`, since it was refused or failed otherwise: see `strictness.py`.
    without_strict: Literal["", "refused", "failed"] = ""


@dataclass(frozen=True, kw_only=True)
class Schemas:
    """`unstrict` has a digest of each model and set of schemas that were found not to work with `strict`."""

    unstrict: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TurnedDown:
    """A model didn't take the request: its provider failed it, or it `declined` in a reply. It is the `fallback`th."""

    fallback: int
    error: AgentError
    way: Literal["permanent", "transient", "declined"]
    status: int | None = None


@dataclass(frozen=True, kw_only=True)
class Doubts:
    """The search for what the last of `turned_down` refuses, which goes on while the run is `giving_up_with` an error.

    `unclear` counts the latest trials that gave no verdict, and `trials` all of this run's. See `blame.py`.
    """

    turned_down: tuple[TurnedDown, ...] = ()
    giving_up_with: AgentError | None = None
    verdicts: tuple[bool, ...] = ()
    unclear: int = 0
    trials: int = 0


@dataclass(frozen=True, kw_only=True)
class Omissions:
    """What this run's result must say was left out: see `setting_aside.py` and `cut_short.py`."""

    is_task_at_fault: bool = False
    set_aside: tuple[str, ...] = ()
    dropped_files: tuple[str, ...] = ()
    cut_short: tuple[CutShort, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Cuts:
    """What has been cut from the transcript since the model last replied, which is not final until it does again.

    `uncut` is the transcript as it was, but for what has joined it after the index `cut_length`. `leaving` has the
    files that were cut, each with whether it is the user's.
    """

    uncut: tuple[Message, ...] | None = None
    cut_length: int = 0
    is_summarised: bool = False
    leaving: tuple[tuple[FileRef, bool], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What was charged for a lost model call, in the conversation's `turn` if it had one."""

    step_id: str
    turn: str
    usage: Usage


@dataclass(frozen=True, kw_only=True)
class Losses:
    """`given_up` has the ids of steps whose outcomes may yet come, and `untold` what the model must hear of them."""

    given_up: tuple[str, ...] = ()
    untold: tuple[str, ...] = ()
    # For each of those steps, whose hooks get its late outcome, as by `hooks.audience`.
    audiences: tuple[tuple[str, RunRef | None], ...] = ()
    estimates: tuple[Estimate, ...] = ()
    # The model of the call that is in flight, which is estimated if the run has to end without it.
    calling: str = ""


@dataclass(frozen=True, kw_only=True)
class Crashes:
    """A tool's name for each time that a worker was lost in it: in all, and since that tool last returned."""

    lost_in: tuple[str, ...] = ()
    lost_in_a_row: tuple[str, ...] = ()
    # The calls that were in flight when another call of their tool was lost, and still are.
    lost_together: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Repeats:
    """`recent_calls` holds each call's name, and a digest of its arguments."""

    recent_calls: tuple[tuple[str, str], ...] = ()
    repeat_warnings: int = 0


@dataclass(frozen=True, kw_only=True)
class Window:
    """`measured` is the weight and the tokens of the last request that the provider counted."""

    measured: tuple[int, int] | None = None
    # Whether the provider read any of that request from its cache, or wrote any to it.
    is_cached: bool = False
    # Where the previous turn's first note stood, and so how far the provider's cache of that turn still holds.
    first_dropped_note: int = 0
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
    # The approvals whose calls have yet to end, and in a sub-agent the ids of those that ran: see `approvals.py`.
    approvals: tuple[Decided, ...] = ()
    used_approvals: tuple[str, ...] = ()
    # For each of the latest steering messages that had an id, the digests of that id and of its text.
    steer_ids: tuple[tuple[str, str], ...] = ()
    # What a fork of a turn has yet to be given: see `later_messages.py`.
    later_messages: tuple[LaterMessage, ...] = ()

    @property
    def inbox_messages(self) -> list[UserMessage]:
        return [
            UserMessage(origin="steering", text=text, files=tuple(file for at, file in self.inbox_files if at == index))
            for index, text in enumerate(self.inbox)
        ]


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """What was delivered under `key`, after the event at `cursor`. It `is_taken` once a wait has had it."""

    key: str
    text: str
    is_taken: bool = False
    cursor: int = 0


@dataclass(frozen=True, kw_only=True)
class Mail:
    """`told` is what a sub-agent last told its parent: its waits, and whether it is idle."""

    arrivals: tuple[Arrival, ...] = ()
    told: tuple[tuple[OpenWait, ...], bool] = ((), False)
    told_of_quota: str = ""
    # The latest keys whose waits have timed out.
    lapsed: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Team:
    """`path` names the agents that the run has been handed through, after its first. The last one has it."""

    path: tuple[str, ...] = ()
    handoffs: int = 0
    handing_to: str | None = None
    # The agent before the last handoff, until the one after it has been described.
    handed_off_by: str = ""


@dataclass(frozen=True, kw_only=True)
class Retrying:
    """The running turn is a retry. `request_before` is the conversation's request as it was until then."""

    failed: FailedTurn
    has_later_turns: bool
    request_before: RunInput


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A conversation's messages. Each goes from `queue`, perhaps by `steering`, to `in_turn` and then `answered`."""

    queue: tuple[ChatMessage | RetryTurn, ...] = ()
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
    total_delegated: Usage = field(default_factory=Usage)
    is_closed: bool = False
    # The ids of the messages whose turns are to begin paused: see `pausing.py`.
    to_pause: tuple[str, ...] = ()
    # See `earlier_turns.py` for these two.
    retrying: Retrying | None = None
    undone_by_hand: tuple[str, ...] = ()
    # For `setting_aside.py`: the id of each message that has had no answer, with the digest of its text; the digests of
    # those that no worker has checked; and the ids of the files that users sent into a running turn.
    unanswered: tuple[tuple[str, str], ...] = ()
    unchecked: tuple[str, ...] = ()
    steered_files: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Undoing:
    """`to_undo` is the rest of a page of effects, and the next page has those before the cursor `undo_before`."""

    to_undo: tuple[Undoable | OtherRun, ...] = ()
    undo_before: int | None = None
    undone: tuple[str, ...] = ()
    # The same calls in words for a conversation's model.
    undone_quoted: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Conduct:
    """What the run has done and read, for the rulings on its calls. It lasts through all a conversation's turns."""

    # The calls of the rounds that are over: see `trail.py`.
    trail: tuple[TrailCall, ...] = ()
    trail_size: int = 0
    trail_is_dropped: bool = False
    # How many `Rule` steps have let a call through. That leaves no event, so the cursor doesn't show it.
    rulings: int = 0
    lock: Lock = "held"
    # The sources that the model has read, and those that it will read next: see `untrusted.py`.
    untrusted: tuple[str, ...] = ()
    arriving: tuple[str, ...] = ()

    @property
    def all_untrusted(self) -> tuple[str, ...]:
        return (*self.untrusted, *self.arriving)


@dataclass(frozen=True, kw_only=True)
class Journal:
    """`events` holds only those of the last transition. Those through cursor `reported` are in a hook's record."""

    events: tuple[Event, ...] = ()
    cursor: int = 0
    reported: int = 0
    report_due: bool = False
    # The records that have been cut and not yet sent: see `hooks.py`.
    owed: tuple[RunHooks, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Findings:
    """See `findings.py`."""

    # The text and the citations so far, of a reply that its provider has paused.
    paused_reply: Turn | None = None
    # The sources that the run's replies have cited. The transcript may have lost them to a summary.
    cited: tuple[Citation, ...] = ()
    # The pages that the provider has found, which a typed answer may name long after a summary.
    found: tuple[Citation, ...] = ()


Group = (
    Clock
    | Spent
    | Funds
    | Retries
    | Schemas
    | Doubts
    | Omissions
    | Cuts
    | Losses
    | Crashes
    | Repeats
    | Window
    | People
    | Mail
    | Team
    | Chat
    | Undoing
    | Conduct
    | Findings
    | Journal
)
GROUPS: dict[type[Group], str] = {
    Clock: "clock",
    Findings: "findings",
    Spent: "spent",
    Funds: "funds",
    Retries: "retries",
    Schemas: "schemas",
    Doubts: "doubts",
    Omissions: "omissions",
    Cuts: "cuts",
    Losses: "losses",
    Crashes: "crashes",
    Repeats: "repeats",
    Window: "window",
    People: "people",
    Mail: "mail",
    Team: "team",
    Chat: "chat",
    Undoing: "undoing",
    Conduct: "conduct",
    Journal: "journal",
}
