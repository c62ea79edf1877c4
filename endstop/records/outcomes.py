"""How a step ended. Most of these are the results of activities, so they are in every history."""

from typing import Annotated, Any, Literal

from pydantic import Field

from endstop.records.data import Data
from endstop.records.messages import Message, ToolResult
from endstop.records.models import FailureKind, Reply
from endstop.records.spec import Spec
from endstop.records.usage import Usage


class Prepared(Data):
    """`spec` is None if the step declined, and has to be thorough."""

    type: Literal["prepared"] = "prepared"
    spec: Spec | None
    warnings: tuple[str, ...] = ()


class Misconfigured(Data):
    type: Literal["misconfigured"] = "misconfigured"
    message: str


class Inherited(Data):
    type: Literal["inherited"] = "inherited"
    messages: tuple[Message, ...]
    more: bool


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


class Replied(Data):
    """A turn, with the verdict on its one terminal call, if that is what it holds."""

    type: Literal["replied"] = "replied"
    reply: Reply
    verdict: Verdict | None = None
    duration_ms: int = 0


class Failed(Data):
    """A model call that gave no turn, with the text and tokens that it had streamed."""

    type: Literal["failed"] = "failed"
    kind: FailureKind | Literal["cancelled"]
    message: str
    status: int | None = None
    retry_after: float | None = None
    text: str = ""
    usage: Usage = Usage()


class Returned(Data):
    type: Literal["returned"] = "returned"
    result: ToolResult
    duration_ms: int = 0
    rewritten: dict[str, Any] | None = None
    usage: Usage | None = None


class NeedsPerson(Data):
    type: Literal["needs_person"] = "needs_person"
    kind: Literal["approval", "question", "confirmation"]
    arguments: dict[str, Any]
    reason: str = ""


class Delegated(Data):
    """The call is valid and allowed, and is a task for a sub-agent."""

    type: Literal["delegated"] = "delegated"
    agent: str
    key: str
    task: str


class Done(Data):
    """A step with nothing to say but what went wrong in it, and for a grader its scores and cost."""

    type: Literal["done"] = "done"
    warnings: tuple[str, ...] = ()
    scores: dict[str, float] = {}  # noqa: RUF012
    usage: Usage = Usage()


class Lost(Data):
    """The step's worker died or was drained, so nobody knows how far it got."""

    type: Literal["lost"] = "lost"
    reason: str
    text: str = ""
    usage: Usage = Usage()


class Unstarted(Data):
    """The step certainly did nothing."""

    type: Literal["unstarted"] = "unstarted"
    reason: str


Outcome = Annotated[
    Prepared
    | Misconfigured
    | Inherited
    | Valid
    | Invalid
    | Replied
    | Failed
    | Returned
    | NeedsPerson
    | Delegated
    | Done
    | Lost
    | Unstarted,
    Field(discriminator="type"),
]
