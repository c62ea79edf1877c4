"""The tools of an MCP server. The `mcp` package is loaded only when a connection opens."""

from endstop.tools.mcp.server import MCPServer

__all__ = ["MCPServer"]
