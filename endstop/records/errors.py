"""Every reason for which a run ends without an answer. These are set on the result, never raised."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from endstop.records.data import Data


class _Error(Data):
    message: str


class AgentSchemaValidationError(_Error):
    """The model's answers didn't validate."""

    category: Literal["schema_validation_failed"] = "schema_validation_failed"
    errors: str


class AgentAmbiguousTurnError(_Error):
    """The model called a terminal together with other tools."""

    category: Literal["ambiguous_tool_turn"] = "ambiguous_tool_turn"
    tools: tuple[str, ...]


class AgentSchemaNotCalledError(_Error):
    """The model wrote plain text, or nothing, when it had to give an answer."""

    category: Literal["schema_not_called"] = "schema_not_called"
    terminals: tuple[str, ...]


class AgentOutputTruncatedError(_Error):
    """The output limit cut the model off."""

    category: Literal["output_truncated"] = "output_truncated"


class AgentRefusedError(_Error):
    """The model, or its provider's filter, refused."""

    category: Literal["refused"] = "refused"
    reason: str


class AgentMaxLLMRetriesError(_Error):
    """The provider failed too many times in a row."""

    category: Literal["max_llm_retries"] = "max_llm_retries"
    model: str
    failures: int
    last_error: str


class AgentLLMPermanentError(_Error):
    """The provider rejected the request, and a retry wouldn't help."""

    category: Literal["llm_permanent_error"] = "llm_permanent_error"
    model: str
    status: int | None


class AgentContextOverflowError(_Error):
    """The conversation doesn't fit the model's window, and nothing more can be cut."""

    category: Literal["context_overflow"] = "context_overflow"
    model: str


class AgentMaxLLMCallsError(_Error):
    """The run made `limit` model calls, its `max_llm_calls`, and has no answer."""

    category: Literal["max_llm_calls"] = "max_llm_calls"
    limit: int


class AgentMaxTokensError(_Error):
    """The run reached `max_tokens`. `used` includes sub-agents, and may be over `limit`."""

    category: Literal["max_tokens"] = "max_tokens"
    limit: int
    used: int


class AgentMaxCostError(_Error):
    """The run reached `max_cost_usd`. `limit` and `used` are US dollars."""

    category: Literal["max_cost"] = "max_cost"
    limit: float
    used: float


class AgentMaxDurationError(_Error):
    """The run's working time reached `max_duration`. `limit` and `used` are seconds."""

    category: Literal["max_duration"] = "max_duration"
    limit: float
    used: float


class AgentQuotaSpentError(_Error):
    """The money of the quota named `quota` is spent until `resets_at`. `limit` and `used` are US dollars.

    They are those of all the runs that share the quota, so `message` leaves them out.
    """

    category: Literal["quota_spent"] = "quota_spent"
    quota: str
    limit: float
    used: float
    resets_at: datetime


class AgentDeadlineError(_Error):
    """The run's `deadline` passed, `limit` seconds after its start."""

    category: Literal["deadline"] = "deadline"
    limit: float


class AgentCancelledError(_Error):
    """The run was cancelled, by its own signal or through Temporal."""

    category: Literal["cancelled"] = "cancelled"


class AgentTerminatedError(_Error):
    """Temporal ended the workflow from outside: it was terminated, or it timed out."""

    category: Literal["terminated"] = "terminated"


class AgentStuckError(_Error):
    """The model kept repeating its calls after two warnings."""

    category: Literal["stuck"] = "stuck"
    tools: tuple[str, ...]


class AgentToolCrashError(_Error):
    """A worker was lost `count` times while it ran `tool`, and the model called that tool again."""

    category: Literal["tool_crashed"] = "tool_crashed"
    tool: str
    count: int


class AgentRejectedError(_Error):
    """`accept`, or the person it asked, sent back too many answers."""

    category: Literal["rejected"] = "rejected"
    reason: str


class AgentInvalidConfigError(_Error):
    """A fault that only the worker can see, such as an unknown agent or a missing key."""

    category: Literal["invalid_config"] = "invalid_config"


class AgentInternalError(_Error):
    """A fault in Endstop, or in something that it depends on."""

    category: Literal["internal_error"] = "internal_error"


AgentError = Annotated[
    AgentSchemaValidationError
    | AgentAmbiguousTurnError
    | AgentSchemaNotCalledError
    | AgentOutputTruncatedError
    | AgentRefusedError
    | AgentMaxLLMRetriesError
    | AgentLLMPermanentError
    | AgentContextOverflowError
    | AgentMaxLLMCallsError
    | AgentMaxTokensError
    | AgentMaxCostError
    | AgentMaxDurationError
    | AgentQuotaSpentError
    | AgentDeadlineError
    | AgentCancelledError
    | AgentTerminatedError
    | AgentStuckError
    | AgentToolCrashError
    | AgentRejectedError
    | AgentInvalidConfigError
    | AgentInternalError,
    Field(discriminator="category"),
]


def ending_of(error: AgentError | None) -> str:
    return error.category if error else "success"
