"""LLM agents as durable Temporal workflows. Every run ends: in your type, or in a typed reason."""

from typing import TYPE_CHECKING

# Each name is imported on first use, so that `endstop --help` loads none of this, and an agent's module no Temporal.
_NAMES = {
    "agent.authority": ("Allow", "Ask", "Deny", "EarlierCall", "Rewrite", "ToolCall"),
    "agent.config": ("AgentConfig",),
    "agent.grading": ("ModelGrader",),
    "client": ("Client",),
    "embedding": ("run_as_child",),
    "exceptions": (
        "CodecError",
        "ConfigError",
        "ControlError",
        "DatabaseError",
        "EndstopError",
        "RunNotFoundError",
        "ServerError",
    ),
    "files.file": ("File",),
    "notifications.receivers": ("Webhook",),
    "notifications.records": ("FailedNotification", "Notification"),
    "plugin": ("EndstopPlugin",),
    "quotas.records": ("Quota", "QuotaStatus", "QuotaUse"),
    "records.budget": ("Budget",),
    "records.effects": ("Effect",),
    "records.errors": (
        "AgentAmbiguousTurnError",
        "AgentCancelledError",
        "AgentContextOverflowError",
        "AgentDeadlineError",
        "AgentError",
        "AgentInternalError",
        "AgentInvalidConfigError",
        "AgentLLMPermanentError",
        "AgentMaxCostError",
        "AgentMaxDurationError",
        "AgentMaxLLMCallsError",
        "AgentMaxLLMRetriesError",
        "AgentMaxTokensError",
        "AgentOutputTruncatedError",
        "AgentQuotaSpentError",
        "AgentRefusedError",
        "AgentRejectedError",
        "AgentSchemaNotCalledError",
        "AgentSchemaValidationError",
        "AgentStuckError",
        "AgentTerminatedError",
        "AgentToolCrashError",
    ),
    "records.events": ("Event", "StepRecord"),
    "records.files": ("FileRef",),
    "records.messages": ("Call", "Message", "ToolResult", "Turn", "UserMessage"),
    "records.models": ("ModelSettings", "Price"),
    "records.findings": ("Citation",),
    "records.result": (
        "AgentResult",
        "AgentRunError",
        "CutShort",
        "GivenDecision",
        "OpenWait",
        "Pending",
        "RunStatus",
        "Spending",
    ),
    "records.usage": ("Usage",),
    "runner": ("run_agent",),
    "runs.billing.groups": ("UsageRow",),
    "runs.deleting.deleter": ("Deletion", "Expiry"),
    "runs.finding.summaries": ("RunSummary",),
    "runs.handles.conversation": ("Conversation", "TurnHandle"),
    "runs.handles.diffing": ("Diff", "diff"),
    "runs.handles.handle": ("RunHandle",),
    "runs.handles.inbox": ("InboxItem",),
    "runs.starting.schedules": ("ScheduleHandle", "ScheduleSummary"),
    "sync": (
        "SyncClient",
        "SyncConversation",
        "SyncRunHandle",
        "SyncScheduleHandle",
        "SyncTurnHandle",
        "run_agent_sync",
    ),
    "tools": ("ToolContext", "ToolError", "WaitFor", "ask_user", "tool"),
    "worker": ("Worker",),
}
_MODULES = {name: f"endstop.{module}" for module, names in _NAMES.items() for name in names}

if TYPE_CHECKING:
    from endstop.agent.authority import Allow, Ask, Deny, EarlierCall, Rewrite, ToolCall
    from endstop.agent.config import AgentConfig
    from endstop.agent.grading import ModelGrader
    from endstop.client import Client
    from endstop.embedding import run_as_child
    from endstop.exceptions import (
        CodecError,
        ConfigError,
        ControlError,
        DatabaseError,
        EndstopError,
        RunNotFoundError,
        ServerError,
    )
    from endstop.files.file import File
    from endstop.notifications.receivers import Webhook
    from endstop.notifications.records import FailedNotification, Notification
    from endstop.plugin import EndstopPlugin
    from endstop.quotas.records import Quota, QuotaStatus, QuotaUse
    from endstop.records.budget import Budget
    from endstop.records.effects import Effect
    from endstop.records.errors import (
        AgentAmbiguousTurnError,
        AgentCancelledError,
        AgentContextOverflowError,
        AgentDeadlineError,
        AgentError,
        AgentInternalError,
        AgentInvalidConfigError,
        AgentLLMPermanentError,
        AgentMaxCostError,
        AgentMaxDurationError,
        AgentMaxLLMCallsError,
        AgentMaxLLMRetriesError,
        AgentMaxTokensError,
        AgentOutputTruncatedError,
        AgentQuotaSpentError,
        AgentRefusedError,
        AgentRejectedError,
        AgentSchemaNotCalledError,
        AgentSchemaValidationError,
        AgentStuckError,
        AgentTerminatedError,
        AgentToolCrashError,
    )
    from endstop.records.events import Event, StepRecord
    from endstop.records.files import FileRef
    from endstop.records.findings import Citation
    from endstop.records.messages import Call, Message, ToolResult, Turn, UserMessage
    from endstop.records.models import ModelSettings, Price
    from endstop.records.result import (
        AgentResult,
        AgentRunError,
        CutShort,
        GivenDecision,
        OpenWait,
        Pending,
        RunStatus,
        Spending,
    )
    from endstop.records.usage import Usage
    from endstop.runner import run_agent
    from endstop.runs.billing.groups import UsageRow
    from endstop.runs.deleting.deleter import Deletion, Expiry
    from endstop.runs.finding.summaries import RunSummary
    from endstop.runs.handles.conversation import Conversation, TurnHandle
    from endstop.runs.handles.diffing import Diff, diff
    from endstop.runs.handles.handle import RunHandle
    from endstop.runs.handles.inbox import InboxItem
    from endstop.runs.starting.schedules import ScheduleHandle, ScheduleSummary
    from endstop.sync import (
        SyncClient,
        SyncConversation,
        SyncRunHandle,
        SyncScheduleHandle,
        SyncTurnHandle,
        run_agent_sync,
    )
    from endstop.tools import ToolContext, ToolError, WaitFor, ask_user, tool
    from endstop.worker import Worker
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'endstop' has no attribute {name!r}")
        # Temporal's sandbox passes Endstop through only for `__import__`. `import_module` would load a second copy.
        return getattr(__import__(_MODULES[name], fromlist=[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__all__ = [
    "AgentAmbiguousTurnError",
    "AgentCancelledError",
    "AgentConfig",
    "AgentContextOverflowError",
    "AgentDeadlineError",
    "AgentError",
    "AgentInternalError",
    "AgentInvalidConfigError",
    "AgentLLMPermanentError",
    "AgentMaxCostError",
    "AgentMaxDurationError",
    "AgentMaxLLMCallsError",
    "AgentMaxLLMRetriesError",
    "AgentMaxTokensError",
    "AgentOutputTruncatedError",
    "AgentQuotaSpentError",
    "AgentRefusedError",
    "AgentRejectedError",
    "AgentResult",
    "AgentRunError",
    "AgentSchemaNotCalledError",
    "AgentSchemaValidationError",
    "AgentStuckError",
    "AgentTerminatedError",
    "AgentToolCrashError",
    "Allow",
    "Ask",
    "Budget",
    "Call",
    "Citation",
    "Client",
    "CodecError",
    "ConfigError",
    "ControlError",
    "Conversation",
    "CutShort",
    "DatabaseError",
    "Deletion",
    "Deny",
    "Diff",
    "EarlierCall",
    "Effect",
    "EndstopError",
    "EndstopPlugin",
    "Event",
    "Expiry",
    "FailedNotification",
    "File",
    "FileRef",
    "GivenDecision",
    "InboxItem",
    "Message",
    "ModelGrader",
    "ModelSettings",
    "Notification",
    "OpenWait",
    "Pending",
    "Price",
    "Quota",
    "QuotaStatus",
    "QuotaUse",
    "Rewrite",
    "RunHandle",
    "RunNotFoundError",
    "RunStatus",
    "RunSummary",
    "ScheduleHandle",
    "ScheduleSummary",
    "ServerError",
    "Spending",
    "StepRecord",
    "SyncClient",
    "SyncConversation",
    "SyncRunHandle",
    "SyncScheduleHandle",
    "SyncTurnHandle",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Turn",
    "TurnHandle",
    "Usage",
    "UsageRow",
    "UserMessage",
    "WaitFor",
    "Webhook",
    "Worker",
    "ask_user",
    "diff",
    "run_agent",
    "run_agent_sync",
    "run_as_child",
    "tool",
]
