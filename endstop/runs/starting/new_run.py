"""From a caller's arguments to a run that is fit to start. Nothing here does I/O, so a workflow can use it too."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from pydantic import ValidationError

from endstop.agent import inputs, variants
from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError
from endstop.files.content import Content
from endstop.files.file import File, to_inline
from endstop.loop import admission
from endstop.loop.versions import latest
from endstop.records import ids
from endstop.records.data import faults, size
from endstop.records.labels import fixed_among
from endstop.records.limits import PAYLOAD_LIMIT
from endstop.records.signals import ChatMessage
from endstop.records.spec import RunInput
from endstop.runs.starting.options import RunOptions, checked
from endstop.tools.base import check_name

In = TypeVar("In")

# An input: text or the agent's `input_schema`, with any files.
Input: TypeAlias = In | File | Sequence[In | File]

NO_CONTENT = Content("")


@dataclass(frozen=True)
class NewRun:
    """A run that is fit to start. `content` has the files that must first be put in the artifact store."""

    id: str
    request: RunInput
    content: Content = NO_CONTENT
    priority: int | None = None

    def __post_init__(self) -> None:
        if size(self.request) <= PAYLOAD_LIMIT:
            return
        if self.request.inline_files:
            raise ConfigError(f"A child's files go in its input, which may take {PAYLOAD_LIMIT:,} bytes as base64.")
        raise ConfigError(f"The input and the instructions together pass {PAYLOAD_LIMIT:,} bytes. Shorten one.")


def content_of(agent: AgentConfig[Any] | str, input: object) -> Content:
    """Return the input as its model will get it, or raise a `ConfigError`.

    For an agent that is given by name, only a worker knows the schema, so any object is let through here.
    """
    if isinstance(input, Content):
        return input
    if isinstance(agent, AgentConfig) and agent.derived.input_shape:
        return inputs.typed(input, agent.derived.input_shape, agent.name)
    return inputs.untyped(input, takes_objects=not isinstance(agent, AgentConfig))


def from_arguments(
    agent: AgentConfig[Any] | str,
    input: object,
    options: Mapping[str, Any],
    *,
    traceparent: str | None = None,
    inline_files: bool = False,
    draw: Callable[[], uuid.UUID] = uuid.uuid4,
) -> NewRun:
    """Return the run that these arguments ask for, or raise a `ConfigError`. `options` are `StartOptions`.

    Checking a large file blocks for a while, so async code calls `launcher.prepare`, which does that in a thread.
    A workflow asks for `inline_files`, since it can't reach the artifact store, and gives its own way to `draw` an id.
    """
    content, given = content_of(agent, input), checked(options)
    try:
        request = RunInput(
            agent=agent.name if isinstance(agent, AgentConfig) else check_name(agent, "An agent"),
            input=content.text,
            files=() if inline_files else content.refs(),
            inline_files=tuple(map(to_inline, content.files)) if inline_files else (),
            traceparent=traceparent,
            fixed_labels=fixed_among(options.get("labels")),
            variant=variants.describe(agent) if isinstance(agent, AgentConfig) else None,
            **{name: value for name, value in given.items() if name in RunInput.model_fields},
        )
    except ValidationError as error:
        raise ConfigError(f"The run can't be started. {faults(error)}") from None
    if fault := admission.input_fault(latest(), request):
        raise ConfigError(fault)
    id = given.get("id") or ids.new_run_id(request.agent, draw())
    return NewRun(id, request, content, given.get("priority"))


def as_conversation(
    new: NewRun, id: str | None, when_busy: str, *, has_context: bool, close_after: float | None = None
) -> tuple[NewRun, ChatMessage]:
    """Divide a run into the conversation that begins if there is none yet, and the message with this `id`."""
    fields = dict(new.request)
    of_message = {name: value for name, value in fields.items() if name in ChatMessage.model_fields}
    of_conversation = {name: fields[name] for name in RunOptions.__annotations__ if name in fields.keys() - of_message}
    of_conversation["fixed_labels"] = new.request.fixed_labels
    if not has_context:  # None keeps the context of the turn before, where an empty one would replace it.
        of_message["context"] = None
    try:
        own = {"id": uuid.uuid4().hex[:16] if id is None else id, "when_busy": when_busy}
        message = ChatMessage.model_validate(of_message | own)
    except ValidationError as error:
        raise ConfigError(f"The message can't be sent. {faults(error)}") from None
    if ids.retried_turn(message.id) is not None:
        raise ConfigError(f"Ids like {message.id!r} are kept for the retries of turns. Give the message another.")
    request = RunInput(agent=new.request.agent, input="", conversation=True, close_after=close_after, **of_conversation)
    return NewRun(new.id, request, new.content, new.priority), message
