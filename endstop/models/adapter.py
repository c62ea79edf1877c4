"""What an adapter is given, and what it must do."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from endstop.records.findings import SearchSettings
from endstop.records.messages import Message
from endstop.records.models import FailureKind, ModelSettings, Reply, ToolSchema
from endstop.records.usage import Usage


@dataclass(frozen=True, kw_only=True)
class CachePlan:
    """The beginnings of a request that other requests share, for an adapter whose provider caches where it is told."""

    # Whether other runs have the same tools and `system`, or with `shared_length` only so many of its characters.
    shares_instructions: bool = True
    shared_length: int | None = None
    # 0 stands for the whole request, 1 for all that comes before the model's last reply, and so on.
    replies_back: tuple[int, ...] = (0,)


@dataclass(frozen=True, kw_only=True)
class ModelRequest:
    """One model call. In `messages`, each turn's calls are followed at once by their results, in order."""

    model: str
    system: str
    messages: Sequence[Message]
    tools: Sequence[ToolSchema] = ()
    settings: ModelSettings = field(default_factory=ModelSettings)
    # On a wrap-up call, the tools that end the run; empty if text ends it. Force them where the model allows.
    answer_with: Sequence[str] | None = None
    # The run's trusted context, for an adapter that picks a tenant's key. It is never sent to the model.
    context: Mapping[str, Any] = field(default_factory=dict)
    # Whether the provider is to enforce the schemas: those of `tools`, or else `reply_schema`, which the text must fit.
    strict: bool = False
    reply_schema: dict[str, Any] | None = None
    # The base64 of each file in `messages`, by its id, until the call ends. It needs the adapter's `file_limits`.
    files: Mapping[str, str] = field(default_factory=dict, repr=False)
    # After a refusal, parts of that request are sent to find its cause. The reply to such a trial is thrown away.
    is_trial: bool = False
    # Only for an adapter that can add a tool in mid-conversation: the names of the tools that aren't shown at first.
    # Those that have been found come last in `tools`, and each belongs at the result whose `found` names it.
    deferred: Collection[str] = ()
    cache: CachePlan = field(default_factory=CachePlan)
    # The provider may search the web. Only an adapter that has `can_search = True` is asked to.
    web_search: SearchSettings | None = None


class Stream(Protocol):
    """Receives a reply as it arrives, so that a call that is cut short keeps its text and token counts."""

    def write(self, text: str) -> None:
        """Add a piece of the reply's visible text."""

    def count(self, usage: Usage) -> None:
        """Replace the tokens counted so far."""


class ModelError(Exception):
    """A failed model call. An adapter raises this and never retries: `kind` tells the run what to do next."""

    def __init__(
        self, kind: FailureKind, message: str, *, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.kind: FailureKind = kind
        self.status = status
        self.retry_after = retry_after


class Adapter(Protocol):
    """Calls models in one wire format. Register your own with `register_adapter`."""

    async def generate(self, request: ModelRequest, stream: Stream) -> Reply:
        """Make exactly one request, and return the reply. Put its tokens in `usage`; Endstop adds calls and cost.

        Raises:
            ModelError: The request failed.
        """
