"""Tools: the `@tool` decorator, and the ready-made ones."""

from endstop.tools.base import Tool, ToolError
from endstop.tools.command import command_tool
from endstop.tools.context import ToolContext
from endstop.tools.function import tool
from endstop.tools.mcp import MCPServer
from endstop.tools.question import ask_user
from endstop.tools.waiting import WaitFor, sleep
from endstop.tools.web_search import WebSearch
from endstop.tools.workspace import workspace_tools

__all__ = [
    "MCPServer",
    "Tool",
    "ToolContext",
    "ToolError",
    "WaitFor",
    "WebSearch",
    "ask_user",
    "command_tool",
    "sleep",
    "tool",
    "workspace_tools",
]
