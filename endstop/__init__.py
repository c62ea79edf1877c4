"""LLM agents as durable Temporal workflows. Every run ends: in your type, or in a typed reason."""

from importlib import import_module
from typing import TYPE_CHECKING

from endstop.agent.authority import Allow, Ask, Deny, EarlierCall, Rewrite, ToolCall
from endstop.agent.config import AgentConfig
from endstop.agent.grading import ModelGrader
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
from endstop.tools import ToolContext, ToolError, WaitFor, ask_user, tool

# These load Temporal's SDK, which takes a while, so they are imported on first use.
_LAZY = {
    "Client": "client",
    "Conversation": "runs.handles.conversation",
    "Deletion": "runs.deleting.deleter",
    "Diff": "runs.handles.diffing",
    "EndstopPlugin": "plugin",
    "Expiry": "runs.deleting.deleter",
    "RunHandle": "runs.handles.handle",
    "RunSummary": "runs.finding.summaries",
    "InboxItem": "runs.handles.inbox",
    "UsageRow": "runs.billing.groups",
    "ScheduleHandle": "runs.starting.schedules",
    "ScheduleSummary": "runs.starting.schedules",
    "SyncClient": "sync",
    "SyncConversation": "sync",
    "SyncRunHandle": "sync",
    "SyncScheduleHandle": "sync",
    "SyncTurnHandle": "sync",
    "TurnHandle": "runs.handles.conversation",
    "Worker": "worker",
    "diff": "runs.handles.diffing",
    "run_agent": "runner",
    "run_agent_sync": "sync",
    "run_as_child": "embedding",
}

if TYPE_CHECKING:
    from endstop.client import Client
    from endstop.embedding import run_as_child
    from endstop.plugin import EndstopPlugin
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
    from endstop.worker import Worker
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'endstop' has no attribute {name!r}")
        return getattr(import_module(f"endstop.{_LAZY[name]}"), name)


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
