"""What a transcript is made of, in a form that belongs to no provider."""

from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from endstop.records.data import Data, added
from endstop.records.files import FileRef
from endstop.records.findings import Citation, ProviderCall
from endstop.records.reasoning import BETWEEN_PASSAGES, passages

Status = Literal[
    "unknown_tool",
    "invalid_arguments",
    "denied",
    "not_run",
    "ok",
    "failed",
    "timed_out",
    "cancelled",
    "outcome_unknown",
]
# The statuses of a call whose handler was never reached.
NEVER_RAN = ("unknown_tool", "invalid_arguments", "denied", "not_run")


class Withheld(Data):
    """`model` has refused a message, and is sent a note in its place. With the id of a `file`, this is of that alone.

    A file that goes `for_room` is only one too many for that model's requests.
    """

    model: str
    file: str = added("")
    for_room: bool = added(False)


class _Message(Data):
    withheld: tuple[Withheld, ...] = added(())
    # The deferred tools that a search found, or that were found in the messages which a summary stands for.
    found: tuple[str, ...] = added(())

    @property
    def file_tokens(self) -> int:
        """What the message's files take of a model's window, by our estimate."""
        return sum(file.tokens for file in files_of(self))


class UserMessage(_Message):
    """Text and files for the model: from the caller, an operator, the runner or a summary.

    Only a customer's transcript has one that `is_set_aside`. The model's own no longer holds it.
    """

    role: Literal["user"] = "user"
    origin: Literal["task", "steering", "runner", "summary"] = "task"
    text: str
    files: tuple[FileRef, ...] = added(())
    is_set_aside: bool = added(False)


class LaterMessage(Data):
    """For a fork: a message that joined the original turn once it had begun so many `calls` from the fork's step on.

    If it came in reply to a question, `answer` is the start of the result that the question's call got.
    """

    message: UserMessage
    message_id: str
    calls: int
    answer: str = ""


class Call(Data):
    """A tool call. `arguments` is the text that the model wrote, which may not be JSON.

    The loop sets `id`, unique in a transcript. The provider's own id may be missing or repeated.
    """

    id: str = ""
    name: str
    arguments: str = "{}"
    provider_id: str = ""


class Native(Data):
    """What only the model that wrote a turn can read back, such as its signed thinking."""

    api: str
    model: str
    items: tuple[dict[str, Any], ...] = ()
    # Set once anything before this turn has changed, which voids a signature over the prefix.
    stale: bool = False
    # A digest of the instructions and tools that it followed, by which a later turn or run knows whether they changed.
    follows: str = added("")


class Turn(_Message):
    """One reply of the model, with the `citations` in its text and the `provider_calls` that were made for it."""

    role: Literal["assistant"] = "assistant"
    text: str = ""
    calls: tuple[Call, ...] = ()
    native: Native | None = None
    citations: tuple[Citation, ...] = added(())
    provider_calls: tuple[ProviderCall, ...] = added(())

    @property
    def reasoning(self) -> str:
        """The reasoning that can be read in `native`, or "". A turn keeps only what its provider wants back."""
        return BETWEEN_PASSAGES.join(passages(self.native.items)) if self.native else ""


class ToolResult(_Message):
    """The one result that a call gets."""

    role: Literal["tool"] = "tool"
    call_id: str
    tool: str
    status: Status
    content: str
    partial: bool = False
    verified: bool = False
    artifact: str | None = None
    files: tuple[FileRef, ...] = added(())

    @property
    def text(self) -> str:
        """The result as the model reads it: never empty, and a failure never looks like a success."""
        body = self.content if self.content.strip() else "(no output)"
        marks: list[str] = [] if self.status == "ok" else [self.status]
        if self.verified:
            marks.append("verified")
        return f"[{', '.join(marks)}] {body}" if marks else body


Message = Annotated[UserMessage | Turn | ToolResult, Field(discriminator="role")]


def files_of(message: _Message) -> tuple[FileRef, ...]:
    return message.files if isinstance(message, UserMessage | ToolResult) else ()


def found_in(messages: Sequence[Message]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for message in messages for name in message.found))


def without_last_replies(messages: Sequence[Message]) -> list[Message]:
    """What a retry begins with, since a model can't be asked to go on from its own last words."""
    kept = list(messages)
    while kept and isinstance(kept[-1], Turn):
        kept.pop()
    return kept


def files_for(message: Message, model: str) -> tuple[FileRef, ...]:
    """Those of its files that are not withheld from this model."""
    withheld = {mark.file for mark in message.withheld if mark.model == model}
    return () if "" in withheld else tuple(file for file in files_of(message) if file.id not in withheld)


def withheld_from(message: Message, model: str) -> bool:
    return Withheld(model=model) in message.withheld


def is_said(message: Message) -> bool:
    """Whether a caller or an operator sent it."""
    return isinstance(message, UserMessage) and message.origin in ("task", "steering")


def without_files(message: Message, gone: Collection[FileRef], note: str) -> Message:
    """`message`, with a note for the model in place of these files."""
    field = "content" if isinstance(message, ToolResult) else "text"
    kept = tuple(file for file in files_of(message) if file not in gone)
    return message.model_copy(update={"files": kept, field: f"{getattr(message, field)}\n{note}"})
