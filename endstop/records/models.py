"""How models are set up, and what one model call returns."""

from typing import Any, Literal

from pydantic import ConfigDict, NonNegativeFloat, PositiveInt

from endstop.records.data import Data, added
from endstop.records.messages import Turn
from endstop.records.usage import Usage

# The prefix of a model whose calls go to a task queue of their own.
DISPATCH = "dispatch"

# "config" is a fault that only the worker can see, such as a missing key. No request was sent.
FailureKind = Literal["transient", "permanent", "overflow", "config"]


class ModelSettings(Data):
    """Settings for each model call. `extra` is merged into the request's body unchanged.

    `by_model` has whole settings for some models, by their names as the agent gives them, in place of these.
    An unknown or invalid field raises Pydantic's `ValidationError`.
    """

    model_config = ConfigDict(extra="forbid")

    max_output_tokens: PositiveInt | None = None
    reasoning_effort: str | None = None
    extra: dict[str, Any] = {}  # noqa: RUF012
    by_model: dict[str, "ModelSettings"] = added({})


class Price(Data):
    """US dollars per million tokens. A cache price that isn't given is the input price.

    `web_searches` is dollars per thousand searches. If it isn't given, it is the catalogue's for that model.

    An unknown field or a negative price raises Pydantic's `ValidationError`.
    """

    model_config = ConfigDict(extra="forbid")

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None
    web_searches: NonNegativeFloat | None = added(None)


def own_cost(usage: Usage, price: Price) -> float:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        max(usage.input_tokens - read - written, 0) * price.input
        + read * (price.input if price.cache_read is None else price.cache_read)
        + written * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
        + usage.web_searches * 1_000 * (price.web_searches or 0)
    ) / 1_000_000


class ToolSchema(Data):
    """A tool as the model sees it. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


class Reply(Data):
    """What a model call returns: the turn, why it stopped, and its usage.

    `stop` is "done" when the model finished, "truncated" when a limit cut it off, "paused" when the provider
    wants the turn sent back to go on, and "discarded" when the provider says that the turn is malformed.
    """

    turn: Turn
    stop: Literal["done", "truncated", "refused", "paused", "discarded"] = "done"
    detail: str = ""
    usage: Usage = Usage()
    # The tokens of the request itself, where `usage` also counts what the provider went on to read.
    request_tokens: int | None = added(None)
