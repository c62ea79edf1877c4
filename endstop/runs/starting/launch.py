"""From a caller's arguments to a workflow's input, and from its result to the caller's type."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from endstop.agent import inputs, variants
from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError
from endstop.files.content import Content
from endstop.files.file import File, to_inline
from endstop.loop import admission
from endstop.loop.versions import latest
from endstop.records import ids
from endstop.records.data import faults, size
from endstop.records.errors import AgentSchemaValidationError
from endstop.records.labels import check_labels
from endstop.records.limits import PAYLOAD_LIMIT
from endstop.records.result import AgentResult
from endstop.records.spec import RunInput
from endstop.tools.base import InvalidArgumentsError, check_name
from endstop.tools.shape import Shape
from endstop.tools.values import lost_in_json

In = TypeVar("In")

# An input: text or the agent's `input_schema`, with any files.
Input: TypeAlias = In | File | Sequence[In | File]

# The caller's type for each terminal. The key None stands for any terminal.
Shapes = Mapping[str | None, Shape[Any]]
TEXT: Shape[str] = Shape(str, "Plain text")


class RunOptions(TypedDict, total=False):
    """What a conversation's turns take too. `Client.start` says what they mean."""

    context: Mapping[str, Any] | None
    allowed_tools: Sequence[str] | None
    labels: Mapping[str, str] | None
    priority: int | None


class StartOptions(RunOptions, total=False):
    """What every way of starting a run takes."""

    id: str | None
    after: str | None


def content_of(agent: AgentConfig[Any] | str, input: object) -> Content:
    """The input as its model will get it, or a `ConfigError`. Only a worker knows the schema of a named agent."""
    if isinstance(input, Content):
        return input
    if isinstance(agent, AgentConfig) and agent.derived.input_shape:
        return inputs.typed(input, agent.derived.input_shape, agent.name)
    return inputs.untyped(input, takes_objects=not isinstance(agent, AgentConfig))


def make_request(
    agent: AgentConfig[Any] | str,
    input: object,
    context: Mapping[str, Any] | None,
    allowed_tools: Sequence[str] | None,
    after: str | None,
    traceparent: str | None = None,
    *,
    labels: Mapping[str, str] | None = None,
    inline: bool = False,
) -> RunInput:
    """A request that is fit to send once its files are stored, or a `ConfigError`. With `inline`, they are in it."""
    content = content_of(agent, input)
    if not isinstance(context, Mapping | None):
        raise ConfigError(f"The context must be a dict of JSON data, not {type(context).__name__}.")
    if isinstance(allowed_tools, str):
        raise ConfigError(f"allowed_tools is a list of names, such as [{allowed_tools!r}].")
    try:
        data = from_json(to_json(dict(context or {})), allow_inf_nan=False)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"The context must be a dict of JSON data. {error}") from None
    if lost := lost_in_json(context, "context"):
        advice = "The context is kept in the run's history, so pass an id, and give tools their secrets by `deps`."
        raise ConfigError(f"{lost}. {advice}")
    try:
        request = RunInput(
            agent=agent.name if isinstance(agent, AgentConfig) else check_name(agent, "An agent"),
            input=content.text,
            files=() if inline else content.refs(),
            inline_files=tuple(map(to_inline, content.files)) if inline else (),
            context=data,
            allowed_tools=allowed_tools,  # type: ignore[arg-type]  # Validation makes it a tuple.
            after=after,
            labels=check_labels(labels),
            traceparent=traceparent,
            variant=variants.describe(agent) if isinstance(agent, AgentConfig) else None,
        )
    except ValidationError as error:
        raise ConfigError(f"The run can't be started. {faults(error)}") from None
    if fault := admission.input_fault(latest(), request):
        raise ConfigError(fault)
    if size(request) > PAYLOAD_LIMIT:
        if request.inline_files:
            raise ConfigError(f"A child's files go in its input, which may take {PAYLOAD_LIMIT:,} bytes as base64.")
        raise ConfigError(f"The input and the instructions together pass {PAYLOAD_LIMIT:,} bytes. Shorten one.")
    return request


def run_id(agent: str, given: str | None, draw: Callable[[], uuid.UUID] = uuid.uuid4) -> str:
    return ids.new_run_id(agent, draw()) if given is None else ids.check_id(given)


def shapes_of(agent: AgentConfig[Any] | str | None, output_schema: Any = None) -> Shapes:
    if output_schema is not None:
        return {None: Shape(output_schema, "The output_schema")}
    if not isinstance(agent, AgentConfig):
        return {}
    shapes: dict[str | None, Shape[Any]] = dict(agent.derived.shapes.items())
    return shapes | {None: TEXT} if agent.allow_text or not shapes else shapes


def typed(result: AgentResult[Any], shapes: Shapes) -> AgentResult[Any]:
    """`parsed` in the caller's type. A worker with another version of that type may have let it through."""
    if result.error or not shapes:
        return result
    try:
        if (shape := shapes.get(result.terminal) or shapes.get(None)) is None:
            raise InvalidArgumentsError(f"The answer came by {result.terminal!r}, which this config lacks.")
        return result.model_copy(update={"parsed": shape.load(result.parsed)})
    except Exception as error:  # A validator may raise anything.
        message = f"The run succeeded, but its answer doesn't fit this caller's type. Read it untyped.\n{error}"
        mismatch = AgentSchemaValidationError(message=message, errors=str(error))
        return result.model_copy(update={"parsed": None, "error": mismatch})
