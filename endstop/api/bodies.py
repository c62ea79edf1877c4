"""What requests send."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import to_json

from endstop.exceptions import ConfigError
from endstop.files.file import File, from_inline
from endstop.records.budget import Budget
from endstop.records.data import faults
from endstop.records.files import InlineFile
from endstop.threads import COMPUTING

MOST_PARTS = 1_000


def _in_one_sentence(value: object, validate: Callable[[object], object]) -> object:
    """pydantic would name a fault for each of the kinds."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"It is text, an object, or a list of up to {MOST_PARTS:,} of those and of files.") from None


Input = Annotated[
    str | dict[str, Any] | Annotated[list[str | dict[str, Any]], Field(max_length=MOST_PARTS)],
    Field(description='Text, an object, or a list of those and of files: {"file": DATA_URI, "name": "scan.png"}.'),
    WrapValidator(_in_one_sentence),
]
Priority = Annotated[int, Field(ge=1, le=5, strict=True, description="From 1, which goes first, to 5.")]
Name = Annotated[str, Field(max_length=200)]


class Body(BaseModel):
    # A misspelt `arguments` must not approve the call as it stood.
    model_config = ConfigDict(extra="forbid")


class SignIn(Body):
    token: str


class Undo(Body):
    retry_failed: bool = Field(
        default=False, strict=True, description="Also try again each undo that failed, although it may have run."
    )
    attempt: Annotated[int, Field(ge=1, strict=True)] | None = Field(
        default=None,
        description="The number of the attempt that this is to begin. If that has begun, it is the answer, and nothing "
        "is done. So a request with `retry_failed` is safe to send again.",
    )


class Variant(Body):
    """What a run has otherwise than its agent does."""

    model: Name | None = None
    instructions: str | None = None
    budget: Budget | None = None


class _Start(Body):
    agent: Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]{1,64}$")]
    input: Input
    id: str | None = None
    labels: dict[str, str] | None = None
    priority: Priority | None = None
    context: dict[str, Any] | None = None


class NewRun(_Start):
    allowed_tools: list[Name] | None = None
    after: str | None = None
    variant: Variant | None = None


class NewMessage(_Start):
    when_busy: Literal["queue", "steer", "interrupt"] = "queue"
    close_after: Annotated[
        float | None, Field(gt=0, strict=True, description="Seconds of idleness that close a new conversation.")
    ] = None


class Steering(Body):
    """One `id` is one message, so a request that has one is safe to send again."""

    id: str | None = None
    input: Input | None = None
    text: str | None = None

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.input is None) == (self.text is None):
            raise ValueError("Give either `input` or `text`.")
        return self


class _Decision(Body):
    id: Annotated[str, Field(description="The pending item's.")]
    by: Name | None = None
    request_id: Annotated[Name | None, Field(description="Any id of yours. It makes this safe to send again.")] = None


class Approval(_Decision):
    arguments: dict[str, Any] | None = None


class Denial(_Decision):
    reason: str = ""


class Answer(_Decision):
    text: str


class Delivery(Body):
    key: str
    payload: Any = None


class Retry(Body):
    model: Name | None = None
    budget: Budget | None = None


class Fork(Variant):
    step: Annotated[int, Field(ge=1)] = 1
    live_tools: bool = False
    id: str | None = None


async def parts_of(input: Input) -> list[str | File]:
    """An input as text and files, or a `ConfigError`. A file only ever comes as its bytes."""
    if not isinstance(input, list):
        return [_as_text(input)]
    return await COMPUTING.run(lambda: [_part(each) for each in input])


def _part(part: str | dict[str, Any]) -> str | File:
    if not (isinstance(part, dict) and "file" in part and part.keys() <= {"file", "name"}):
        return _as_text(part)
    try:
        return from_inline(InlineFile.model_validate(part))
    except ValidationError as error:
        raise ConfigError(f"A file is malformed. {faults(error)}") from None


def _as_text(part: str | dict[str, Any]) -> str:
    return part if isinstance(part, str) else to_json(part).decode()
