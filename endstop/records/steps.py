"""What the loop asks to have done, and the outcome that each step gives.

Most steps run as an activity, whose whole input they are. Its name is in every history, so it never changes.
"""

from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, cast, get_args

from endstop.records.data import Data, added, digest
from endstop.records.effects import Undoable
from endstop.records.messages import Call
from endstop.records.outcomes import (
    Delegated,
    Done,
    Failed,
    HandsOff,
    Inherited,
    InputRead,
    Invalid,
    Lost,
    Misconfigured,
    NeedsPerson,
    Outcome,
    OutOfOrder,
    Postponed,
    Prepared,
    Replied,
    Returned,
    Reverted,
    Ruled,
    ToUndo,
    Unavailable,
    Undid,
    Unstarted,
    Valid,
    WaitBegun,
)
from endstop.records.result import AgentResult
from endstop.records.signals import Decision, Delivery, Pause, Relay, Resume, Undone
from endstop.records.spec import Gate, Rehearsal, Resumption, RunInput, UndoTarget
from endstop.records.trail import AfterUntrusted
from endstop.records.transcript import RECALLED, Note, Position

Own = TypeVar("Own")

# What a run owes once its ending is decided.
Duty = Literal["grade", "remember", "announce", "undo", "measure"]


class RunRef(Data):
    """Whose step this is.

    `uid` is never used again, even when `id` is. `key` finds the agent's code, and `ancestors` that of the
    agents above it. `edition` grows each time that the run's agent is described anew: at a handoff, at each turn
    of a conversation, and when a deploy changes its schemas. `turn` is the id of the message that began that turn.
    """

    id: str
    uid: str
    agent: str
    key: str
    context: dict[str, Any] = {}  # noqa: RUF012
    ancestors: tuple[str, ...] = ()
    traceparent: str | None = None
    edition: int = added(0)
    turn: str = added("")

    def traceparent_of(self, call_id: str) -> str | None:
        """The span of a call to a sub-agent. The child needs its id long before the span is recorded."""
        if not self.traceparent:
            return None
        version, trace_id, _, flags = self.traceparent.split("-")
        return f"{version}-{trace_id}-{digest((self.uid, call_id))}-{flags}"


def handoff_key(home: str, agent: str) -> str:
    """The key of an agent that a run reaches by handoffs, from the agent whose key is `home`."""
    return f"{home}/>{agent}"


def home_key(key: str) -> str:
    home, _, last = key.rpartition("/")
    return home if last.startswith(">") else key


class Gives(Generic[Own]):
    """Pairs a step with its own outcomes. Any step may also be `Lost` or `Unstarted`."""

    def checked(self, outcome: Outcome) -> Own | Lost | Unstarted:
        """`outcome`, which has come over the wire, if this step can give it."""
        [own] = get_args(vars(type(self))["__orig_bases__"][-1])
        if not isinstance(outcome, own | Lost | Unstarted):
            raise TypeError(f"{type(self).__name__} can't end in {outcome.type!r}")
        return cast(Own, outcome)

    @classmethod
    def done_by(cls, function: Callable[[Any, Self], Awaitable[Own | Lost | Unstarted]]) -> tuple[type[Self], Any]:
        """A row for a table of steps, whose function the type checker holds to this step's outcomes."""
        return cls, function


class Account(Data):
    """What the ledger must know of a step besides its `RunRef`. `attempt` names this one sending of it within its run.

    `top_id` and `top_agent` are of the run that has no parent, as it was started. Each is empty if it is the step's.
    Only a worker that doesn't know the quotas reads `is_under_quota`, which is as of the run's or the turn's start.
    """

    attempt: str
    labels: dict[str, str] = added({})
    top_id: str = added("")
    top_agent: str = added("")
    is_under_quota: bool = added(False)
    fixed_labels: dict[str, str] | None = added(None)


class Payload(Data):
    """A step as it is sent to a worker. As a `last_resort`, even a worker that lacks its code must give an outcome."""

    activity: ClassVar[str]

    last_resort: bool = added(False)
    # How often each worker has handed it back for a fault of its own.
    declined_by: dict[str, int] = added({})
    # Whether its live text is wanted in heartbeats. A replay never compares an activity's input.
    watched: bool = added(False)
    # Only a step that may call a model has one, and only if there is a database.
    account: Account | None = added(None)
    # Its worker tells the run if it takes this many seconds. A timer would be billed also for a quick step.
    slow_after: float = added(0)


class _Work(Payload):
    @property
    def lane(self) -> str:
        """At most one step is in flight in each lane."""
        return "main"


class _CallWork(_Work):
    call: Call

    @property
    def lane(self) -> str:
        return self.call.id


class MayWait(_Work):
    """A step of a run's start. Only a run that `may_wait` understands the outcome `Unavailable`."""

    may_wait: bool = added(False)


class Prepare(MayWait, Gives[Prepared | Misconfigured | Unavailable]):
    """Describe the agent. Unless `thorough`, decline if that takes I/O or the user's code."""

    activity = "endstop.Prepare"

    run: RunRef
    request: RunInput
    thorough: bool
    # The digest of the description that the run already has.
    known: str = added("")
    # Unless the run knows of deferred tools, it is given them as ordinary ones.
    may_defer: bool = added(False)


class ReadInput(MayWait, Gives[InputRead | Misconfigured | Unavailable]):
    """Check an input that no client could: validate it by the agent's schema, and store the files that came in it."""

    activity = "endstop.ReadInput"

    run: RunRef
    request: RunInput
    validates: bool


class Inherit(_Work, Gives[Inherited | Misconfigured]):
    """Fetch a page of an ended run's transcript."""

    activity = "endstop.Inherit"

    run_id: str
    start: int
    resumes: Resumption | None = added(None)
    # How many calls of its trail a retry or a fork has so far. With None, it takes none.
    trail_start: int | None = added(None)
    # The same for the messages that a fork of a turn is given later.
    later_start: int | None = added(None)


WaitCause = Literal["", "rate_limit", "outage"]


class Patience(Data):
    """For how many seconds a worker may keep a model call unsent: under a rate limit, or to probe in an outage.

    `since` is the call's place in the queue. It stays the same when a call that `has_waited` is sent again.
    Only the metrics read `backoff`, the seconds for which the run has just held the call back, and its cause.
    A run that knows of quotas says how long the call may wait `for_quota`, and how much of that `for_database`.
    """

    since: float
    for_limit: float
    for_probe: float = 0
    has_waited: bool = False
    backoff: float = added(0)
    backoff_cause: WaitCause = added("")
    for_quota: float | None = added(None)
    for_database: float = added(0)


# What a trial asks of the model, so that its reply is short.
TRIAL_TASK = "This is only a test of the connection. Call no tool, and reply with the one word OK."


class Trial(Data):
    """A part of a request, which is sent to see whether the provider takes it: see `loop/trials.py`.

    It has the messages before the index `end`, or if it `is_alone` only the first `text_length` characters of the
    last of those. With `files`, it has only the files with these ids. `padding` adds so many bytes that say nothing.
    """

    end: int
    is_alone: bool = added(False)
    text_length: int | None = added(None)
    files: tuple[str, ...] | None = added(None)
    padding: int = added(0)


class CallModel(_Work, Gives[Replied | Failed | Postponed]):
    activity = "endstop.CallModel"

    run: RunRef
    number: int
    model: str
    position: Position
    notes: tuple[Note, ...] = ()
    wrap_up: bool = False
    # Send it even if its endpoint is known to be down.
    must_send: bool = added(False)
    patience: Patience | None = added(None)
    # Send the schemas plain. If `strict_was_refused` just now, a reply proves that this model doesn't take them strict.
    without_strict: bool = added(False)
    strict_was_refused: bool = added(False)
    # Nobody sees or reads the reply to a trial.
    trial: Trial | None = added(None)
    # Where the first note of a conversation's previous turn stood. Up to there, its requests were as this one is.
    first_dropped_note: int = added(0)

    @property
    def recalls_in_note(self) -> bool:
        return any(note.level == RECALLED for note in self.notes)


class Summarise(_Work, Gives[Replied | Failed | Postponed]):
    """Summarise the first `cut` messages, read in at most `input_bytes`, into at most `output_bytes`."""

    activity = "endstop.Summarise"

    run: RunRef
    number: int
    model: str
    position: Position
    cut: int
    input_bytes: int
    output_bytes: int
    must_send: bool = added(False)
    patience: Patience | None = added(None)


class ReadReply(Payload, Gives[Replied | Failed]):
    """Parse and validate a dispatched model's reply, on the agent's own queue. It is part of a `CallModel`."""

    activity = "endstop.Read"

    run: RunRef
    replied: Replied


class _ToolWork(_CallWork):
    run: RunRef
    approved: bool = False
    edited: bool = False
    # With this, the policies have let the call through already, and aren't asked again.
    ruling: Ruled | None = added(None)
    # The untrusted sources that the model had read when it made the call.
    untrusted: tuple[str, ...] = added(())
    # How far the run had got. A copy of its trail that has got less far is out of date.
    progress: int | None = added(None)


class CallStep(_ToolWork):
    """A step that rules on a call, and may then make it. The digest is of the recorded schema."""

    schema_digest: str
    limit: int
    timeout: float
    attempt: int = 1
    # The digest of the values that a person approved.
    seal: str = added("")
    # What guarded the tool when the run began. A worker of another deploy may lack it.
    gate: Gate = added(None)
    has_policy: bool = added(False)
    takes_files: bool = added(False)
    takes_waits: bool = added(False)
    checkpoint: str = added("")
    # What becomes of the call if the worker's own tool isn't read-only.
    on_effect: AfterUntrusted = added("allow")
    # Other calls may be let through while this one is ruled on. See `loop/rulings.py`.
    is_out_of_order: bool = added(False)


class Rule(CallStep, Gives[Ruled | Returned | NeedsPerson | OutOfOrder]):
    """Look up, validate and authorise, and never execute. It gives a result only for a call that is turned away."""

    activity = "endstop.Rule"


class CallTool(CallStep, Gives[Returned | NeedsPerson | OutOfOrder | Delegated | WaitBegun | HandsOff]):
    """Look up, validate, authorise, execute and normalise."""

    activity = "endstop.CallTool"


class Rehearse(CallTool):
    """A fork's `CallTool`. It has a name of its own, so that a worker too old to rehearse can't make the call."""

    activity = "endstop.Rehearse"

    of: Rehearsal


class ListUndo(_Work, Gives[ToUndo | Misconfigured]):
    """List the effects that came `before` a cursor of the target's journal."""

    activity = "endstop.ListUndo"

    run: RunRef
    target: UndoTarget
    before: int | None


class ListRestOfUndo(ListUndo, Gives[ToUndo | Misconfigured]):
    """List only what the attempts before this one left. A worker too old for that doesn't know the activity's name."""

    activity = "endstop.ListRestOfUndo"

    attempt: int
    retries_failed: bool


class UndoCall(_Work, Gives[Reverted]):
    activity = "endstop.UndoCall"

    run: RunRef
    effect: Undoable


class RunUndo(_Work, Gives[Undid]):
    """Start the run that undoes another, unless it has been started, and wait for its end."""

    run_id: str
    request: RunInput

    @property
    def lane(self) -> str:
        return "undo"


class AwaitUndo(Payload, Gives[Undid]):
    """Part of a `RunUndo`."""

    activity = "endstop.AwaitUndo"

    run_id: str


class Verify(_ToolWork, Gives[Valid]):
    """Ask the tool's `verify` whether a call whose worker was lost took effect."""

    activity = "endstop.Verify"


class RunChild(_CallWork, Gives[Done]):
    run_id: str
    request: RunInput


class Collect(_CallWork, Gives[Returned]):
    """Turn a sub-agent's ending, whatever it was, into a result."""

    activity = "endstop.Collect"

    run: RunRef
    run_id: str
    limit: int
    # The untrusted sources that this run or the sub-agent has read. If `trail_is_missing`, the sub-agent's are unknown.
    untrusted: tuple[str, ...] = added(())
    trail_is_missing: bool = added(False)


class CheckEdit(_Work, Gives[Valid | Invalid]):
    """Validate the arguments that an approver gave in place of the model's."""

    activity = "endstop.CheckEdit"

    id: str
    key: str
    tool: str
    arguments: dict[str, Any]
    terminal: bool
    # A toolset may differ from run to run.
    run: RunRef | None = added(None)
    # What the call would have run with, unedited. Given this, the outcome's value is any other JSON that is to run.
    stored: dict[str, Any] | None = added(None)

    @property
    def lane(self) -> str:
        return "edit"


class Send(_Work, Gives[Done]):
    run_id: str
    signal: Decision | Relay | Delivery | Pause | Resume | Undone

    @property
    def lane(self) -> str:
        return "send"


class _AnswerWork(_Work):
    run: RunRef
    terminal: str | None
    value: Any


class Review(_AnswerWork, Gives[Valid | Invalid | NeedsPerson]):
    """Put a valid answer before `accept`."""

    activity = "endstop.Review"


class Grade(_AnswerWork, Gives[Done]):
    activity = "endstop.Grade"
    duty: ClassVar[Duty] = "grade"

    task: str


class Remember(_AnswerWork, Gives[Done]):
    activity = "endstop.Remember"
    duty: ClassVar[Duty] = "remember"

    task: str
    scores: dict[str, float]
    untrusted: tuple[str, ...] = added(())


class RunHooks(_Work, Gives[Done]):
    """Give the hooks the events after cursor `after`, up to `through`."""

    activity = "endstop.Report"

    run: RunRef
    step: int
    after: int
    through: int

    @property
    def lane(self) -> str:
        return "report"


class Measure(_Work, Gives[Done]):
    """Record the run's own span and metrics, now that its ending is known."""

    activity = "endstop.Measure"
    duty: ClassVar[Duty] = "measure"

    run: RunRef
    caller: str | None
    model: str
    started_at: float
    result: AgentResult[Any]

    @property
    def lane(self) -> str:
        return "measure"


class Interrupt(Data):
    """Cancel the steps in these lanes. Each still gives an outcome."""

    lanes: tuple[str, ...]


class Wait(Data):
    """Nothing to do until a step ends, a signal comes or the clock reaches `until`."""

    until: float | None = None


class Finish(Data):
    result: AgentResult[Any]


Work = (
    Prepare
    | ReadInput
    | Inherit
    | CallModel
    | Summarise
    | Rule
    | CallTool
    | Verify
    | ListUndo
    | UndoCall
    | RunUndo
    | RunChild
    | Collect
    | CheckEdit
    | Send
    | Review
    | Grade
    | Remember
    | RunHooks
    | Measure
)
Step = Work | Interrupt | Wait | Finish
