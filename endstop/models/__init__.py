"""One adapter per wire format, and the routing, prices and text protocols around them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from endstop.models.adapter import Adapter, CachePlan, ModelError, ModelRequest, Stream
from endstop.models.attachments import FileLimits
from endstop.models.json_protocol import JsonProtocol
from endstop.models.protocol import FinalAnswer, ParseError, TextProtocol
from endstop.models.routing import register_adapter, register_endpoint
from endstop.records.findings import ProviderCall, SearchSettings, Source
from endstop.records.messages import Call, Message, Native, ToolResult, Turn, UserMessage
from endstop.records.models import Reply, ToolSchema

if TYPE_CHECKING:
    from endstop.models.chat import ChatAdapter
    from endstop.models.messages import MessagesAdapter
    from endstop.models.responses import ResponsesAdapter

__all__ = [
    "Adapter",
    "CachePlan",
    "Call",
    "ChatAdapter",
    "FileLimits",
    "FinalAnswer",
    "JsonProtocol",
    "Message",
    "MessagesAdapter",
    "ModelError",
    "ModelRequest",
    "Native",
    "ParseError",
    "ProviderCall",
    "Reply",
    "ResponsesAdapter",
    "SearchSettings",
    "Source",
    "Stream",
    "TextProtocol",
    "ToolResult",
    "ToolSchema",
    "Turn",
    "UserMessage",
    "register_adapter",
    "register_endpoint",
]


def __getattr__(name: str) -> Any:
    """An adapter is imported on first use, because its SDK takes up to a second to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{name.removesuffix('Adapter').lower()}"), name)
