"""How a step ended. Most of these are the results of activities, so they are in every history."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from endstop.records.data import Data, added, digest
from endstop.records.effects import EffectState, OtherRun, Undoable
from endstop.records.errors import AgentQuotaSpentError
from endstop.records.files import FileRef
from endstop.records.findings import Gathered, ProviderCall
from endstop.records.messages import LaterMessage, Message, ToolResult
from endstop.records.models import FailureKind, Reply
from endstop.records.result import CutShort
from endstop.records.spec import Restrictions, Revision, Spec, Tuning
from endstop.records.trail import Trail, TrailCall
from endstop.records.usage import SoFar, Usage


class MayHaveSent(Data):
    """An outcome that a model call or a grader can have. `sent` has the time of each request that its activity sent.

    It is None unless a worker gave the outcome, and one that is newer than 0.2.0.
    """

    sent: tuple[float, ...] | None = added(None)


class Prepared(Data):
    """`spec` is None if the step declined, and has to be thorough, or if it `is_as_known`.

    Such a spec has `traceparent` and `is_plain` anew, since its digest leaves those out.
    """

    type: Literal["prepared"] = "prepared"
    spec: Spec | None
    warnings: tuple[str, ...] = ()
    is_as_known: bool = added(False)
    traceparent: str | None = added(None)
    is_plain: bool = added(False)
    # The untrusted sources behind what was recalled from memory.
    untrusted: tuple[str, ...] = added(())
    restrictions: Restrictions | None = added(None)


class Misconfigured(Data):
    type: Literal["misconfigured"] = "misconfigured"
    message: str


class Unavailable(Data):
    """Something that the run needs for its start is away, and is worth `patience` seconds of waiting."""

    type: Literal["unavailable"] = "unavailable"
    message: str
    patience: float


class InputRead(Data):
    type: Literal["input_read"] = "input_read"
    text: str
    files: tuple[FileRef, ...] = ()


class Inherited(Data):
    """A page of another run's transcript, or of its trail once the transcript is through."""

    type: Literal["inherited"] = "inherited"
    messages: tuple[Message, ...]
    more: bool
    untrusted: tuple[str, ...] = added(())
    trail: tuple[TrailCall, ...] = added(())
    trail_is_dropped: bool = added(False)
    later: tuple[LaterMessage, ...] = added(())
    gathered: Gathered = added(Gathered())


class Valid(Data):
    """The validated value, as JSON data."""

    type: Literal["valid"] = "valid"
    value: Any = None


class Invalid(Data):
    type: Literal["invalid"] = "invalid"
    errors: str


class Unparsed(Data):
    """A text protocol found no call and no answer in the turn."""

    type: Literal["unparsed"] = "unparsed"
    advice: str


Verdict = Annotated[Valid | Invalid | Unparsed | Misconfigured, Field(discriminator="type")]


class Replied(MayHaveSent):
    """A turn, with the verdict on its one terminal call, if that is what it holds.

    With a `revision`, a deploy has changed the run's schemas, and they are so from this turn on.
    `unsent_files` has the ids of those for which the model's limits left no room in this request.
    """

    type: Literal["replied"] = "replied"
    reply: Reply
    verdict: Verdict | None = None
    duration_ms: int = 0
    estimated: bool = added(False)
    warnings: tuple[str, ...] = added(())
    revision: Revision | None = added(None)
    unsent_files: tuple[str, ...] = added(())


class Failed(MayHaveSent):
    """A model call that gave no turn, with the text and tokens that it had streamed.

    With `later`, the provider is busy or away, and is expected back. With `bad_thinking`, it refused the thinking
    that was sent back to it, and with `bad_files` a file. With `estimated`, a budget counts tokens that were guessed.
    With a `revision`, there was a reply, but it was written for schemas that a deploy has since changed.
    With `limited`, a rate limit refused it while other calls are served, after it had `waited` so many seconds.
    A transient failure that came before any text `may_be_refusal`, since some servers refuse with a 500 or hang up.
    `answer` is the JSON of a typed answer, as far as watchers had been shown it.
    If it `is_of_quota`, a quota kept it from being sent, and neither the model nor its key is at fault.
    If it `was_replying`, it was cancelled in the middle of text that was no draft.
    """

    type: Literal["failed"] = "failed"
    kind: FailureKind | Literal["cancelled"]
    message: str
    status: int | None = None
    retry_after: float | None = None
    text: str = ""
    usage: Usage = Usage()
    later: bool = added(False)
    bad_thinking: bool = added(False)
    bad_files: bool = added(False)
    estimated: bool = added(False)
    revision: Revision | None = added(None)
    limited: bool = added(False)
    waited: float = added(0)
    may_be_refusal: bool = added(False)
    answer: str = added("")
    is_of_quota: bool = added(False)
    was_replying: bool = added(False)
    provider_calls: tuple[ProviderCall, ...] = added(())


class QuotaHold(Data):
    """Why a quota held a call back. If its money is spent, the run ends with `error` unless it `waits`."""

    cause: Literal["no_room", "database", "spent"]
    error: AgentQuotaSpentError | None = None
    waits: bool = False


class Postponed(MayHaveSent):
    """A model call that wasn't sent: its endpoint is `down`, or else it couldn't stay in its worker's queue.

    With `limited`, what it had `waited` for there was its provider's rate limit. It may also be a `quota`.
    """

    type: Literal["postponed"] = "postponed"
    reason: str
    down: bool
    limited: bool = added(False)
    waited: float = added(0)
    quota: QuotaHold | None = added(None)


class Returned(Data):
    type: Literal["returned"] = "returned"
    result: ToolResult
    duration_ms: int = 0
    rewritten: dict[str, Any] | None = None
    usage: Usage | None = None
    value: str | None = added(None)
    # The untrusted sources that the worker knows to be behind the result.
    untrusted: tuple[str, ...] = added(())
    # As in a sub-agent's result.
    cut_short: tuple[CutShort, ...] = added(())
    is_rehearsed: bool = added(False)


class Ruled(Data):
    """The call is valid and may run. `rewritten` holds the arguments that a policy put in place of the model's."""

    type: Literal["ruled"] = "ruled"
    rewritten: dict[str, Any] | None = None


class OutOfOrder(Data):
    """A policy looked at the earlier calls while others may have been let through unseen. Nothing has run."""

    type: Literal["out_of_order"] = "out_of_order"


class NeedsPerson(Data):
    """`arguments` are the values that will run, and `seal` is their digest.

    `run_with` is the JSON that gives those values, where validating the values themselves would change them.
    """

    type: Literal["needs_person"] = "needs_person"
    kind: Literal["approval", "question", "confirmation"]
    arguments: dict[str, Any]
    reason: str = ""
    run_with: dict[str, Any] | None = added(None)
    seal: str = added("")
    untrusted: tuple[str, ...] = added(())

    @classmethod
    def of(cls, kind: Literal["approval", "confirmation"], shown: Any, stored: Any, reason: str) -> Self:
        run_with = None if stored == shown else stored
        return cls(kind=kind, arguments=shown, reason=reason, run_with=run_with, seal=digest(shown))


class Delegated(Data):
    """The call is valid and allowed, and is a task for a sub-agent."""

    type: Literal["delegated"] = "delegated"
    agent: str
    key: str
    task: str


class WaitBegun(Data):
    """The call stays open for a delivery under `key`. With none, it sleeps."""

    type: Literal["wait_begun"] = "wait_begun"
    key: str | None
    seconds: float
    rewritten: dict[str, Any] | None = None


class HandsOff(Data):
    type: Literal["hands_off"] = "hands_off"
    agent: str


class ToUndo(Data):
    """A page of what there is to undo, newest first. It is empty once there is no more."""

    type: Literal["to_undo"] = "to_undo"
    items: tuple[Undoable | OtherRun, ...]
    ancestors: tuple[str, ...] = ()
    tuning: Tuning = Tuning()
    warnings: tuple[str, ...] = ()


class Reverted(Data):
    type: Literal["reverted"] = "reverted"
    state: EffectState
    detail: str = ""
    may_have_run: bool | None = added(None)


class Undid(Data):
    type: Literal["undid"] = "undid"
    undone: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # The same calls in words for a model, and the untrusted sources that those words may come from.
    quoted: tuple[str, ...] = added(())
    untrusted: tuple[str, ...] = added(())


class Done(MayHaveSent):
    """A step with nothing to say but what went wrong in it.

    A grader adds its scores and cost, and a sub-agent its trail.
    """

    type: Literal["done"] = "done"
    warnings: tuple[str, ...] = ()
    scores: dict[str, float] = {}  # noqa: RUF012
    usage: Usage = Usage()
    trail: Trail | None = added(None)


class Lost(MayHaveSent):
    """The step's worker died or was `drained`, so nobody knows how far it got.

    If that worker is only silent, it may yet send the outcome under `step_id`.
    """

    type: Literal["lost"] = "lost"
    reason: str
    text: str = ""
    usage: Usage = Usage()
    drained: bool = added(False)
    step_id: str | None = added(None)
    # The JSON of a tool's last checkpoint.
    checkpoint: str = added("")
    # What the last heartbeat said of a model call.
    so_far: SoFar | None = added(None)


class HandedBack(MayHaveSent):
    """The step goes back to the queue, and the loop never hears of it.

    A worker that lacks its code says for how many seconds to look for one that has it. So does one with a fault of its
    own, such as a wrong key, and it adds its name and the `reason`. If the fault may be the run's after all, a model
    call's `failure` comes too.
    """

    type: Literal["handed_back"] = "handed_back"
    patience: float | None = None
    worker: str = added("")
    reason: str = added("")
    failure: Failed | None = added(None)


class Unstarted(MayHaveSent):
    """The step certainly did nothing."""

    type: Literal["unstarted"] = "unstarted"
    reason: str


Outcome = Annotated[
    Prepared
    | Misconfigured
    | Unavailable
    | InputRead
    | Inherited
    | Valid
    | Invalid
    | Replied
    | Failed
    | Postponed
    | Returned
    | Ruled
    | OutOfOrder
    | NeedsPerson
    | Delegated
    | WaitBegun
    | HandsOff
    | ToUndo
    | Reverted
    | Undid
    | Done
    | Lost
    | HandedBack
    | Unstarted,
    Field(discriminator="type"),
]


def usage_of(outcome: Outcome) -> Usage:
    """What a model call or a grader used."""
    if isinstance(outcome, Replied):
        return outcome.reply.usage
    return outcome.usage if isinstance(outcome, Failed | Lost | Done) else Usage()
