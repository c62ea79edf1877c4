"""A real MCP server for tests: `COMMAND` serves over stdio, and `HTTPServer` over loopback.

Its tools, listed three to a page:

- `add(a, b)`, `pid()`, `env(name)` and `repeat(text, times)` answer at once.
- `hang(marker)` writes the server's pid to that file and waits, so that a test can kill it mid-call.
  If the call is cancelled, the file then reads "cancelled".
- `fail(message)` gives an error result, and `refuse()` a protocol error.
- `media()`, `structured()` and `silent()` give content other than text, and `give(blocks)` gives those blocks.
- `header(name)` answers with that header of its request. With `X-Tenant`, each description names the tenant.
- Three with awkward names answer with their names.
"""

import argparse
import asyncio
import contextlib
import os
import socket
import sys
from pathlib import Path

COMMAND = [sys.executable, __file__]
AWKWARD_NAMES = ["files.read", "files/read", "long" * 25]


class HTTPServer:
    """The server as a process. `start()` after `kill()` comes back at the same `url`.

    With `token`, requests need it as a bearer token. `legacy` speaks only the protocol that has sessions.
    """

    def __init__(self, *, token: str = "", legacy: bool = False) -> None:
        from endstop.server.ports import free_port

        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self._flags = [f"--token={token}", *["--legacy"] * legacy]

    def __enter__(self) -> "HTTPServer":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        from tests.support.forked import MCP, ROOT, Forked

        # Its stdin is a socket that already listens, so there is no start to wait for.
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.process = Forked(MCP, [__name__, "--http", *self._flags], cwd=ROOT, stdin=listener.fileno())

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


async def pid_in_call(marker: Path) -> int:
    """Wait until `hang` has started, and give the pid of the server that runs it."""
    async with asyncio.timeout(60):
        while not (marker.exists() and marker.read_text()):
            await asyncio.sleep(0.02)
    return int(marker.read_text())


def takes(**types: str) -> dict:
    properties = {name: {"type": type_} for name, type_ in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


SCHEMAS = {
    "add": takes(a="integer", b="integer"),
    "env": takes(name="string"),
    "header": takes(name="string"),
    "give": takes(blocks="array"),
    "repeat": takes(text="string", times="integer"),
    "hang": takes(marker="string"),
    "fail": takes(message="string"),
} | {name: {"type": "object"} for name in ("pid", "refuse", "media", "structured", "silent", *AWKWARD_NAMES)}


def build():
    import mcp_types as types
    from mcp.server import Server
    from mcp.shared.exceptions import MCPError

    def text(value: object, **more) -> types.CallToolResult:
        return types.CallToolResult(content=[types.TextContent(text=str(value))], **more)

    async def list_tools(ctx, params):
        start = int(params.cursor) if params and params.cursor else 0
        page = list(SCHEMAS.items())[start : start + 3]
        tenant = ctx.request and ctx.request.headers.get("x-tenant")
        end = f" for {tenant}." if tenant else "."
        return types.ListToolsResult(
            tools=[types.Tool(name=name, description=f"Does {name}{end}", input_schema=s) for name, s in page],
            next_cursor=str(start + 3) if start + 3 < len(SCHEMAS) else None,
        )

    async def call_tool(ctx, params):
        arguments = params.arguments or {}
        match params.name:
            case "add":
                return text(arguments["a"] + arguments["b"])
            case "pid":
                return text(os.getpid())
            case "env":
                return text(os.environ.get(arguments["name"], "unset"))
            case "header":
                return text(ctx.request.headers.get(arguments["name"], "unset"))
            case "give":
                return types.CallToolResult.model_validate({"content": arguments["blocks"]})
            case "repeat":
                return text(arguments["text"] * arguments["times"])
            case "hang":
                marker = Path(arguments["marker"])
                marker.write_text(str(os.getpid()))
                try:
                    await asyncio.Event().wait()
                finally:
                    marker.write_text("cancelled")
            case "fail":
                return text(arguments["message"], is_error=True)
            case "refuse":
                raise MCPError(types.INVALID_PARAMS, "Not today.")
            case "media":
                notes = types.TextResourceContents(uri="file:///notes.txt", text="Some notes.")
                report = types.BlobResourceContents(uri="file:///a.pdf", blob="QUI=", mime_type="application/pdf")
                blocks = [
                    types.ImageContent(data="QUJD" * 1000, mime_type="image/png"),
                    types.ResourceLink(name="log", uri="file:///log.txt"),
                    types.EmbeddedResource(resource=notes),
                    types.EmbeddedResource(resource=report),
                ]
                return types.CallToolResult(content=blocks)
            case "structured":
                return types.CallToolResult(content=[], structured_content={"total": 3})
            case "silent":
                return types.CallToolResult(content=[])
        return text(params.name)

    return Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_stdio() -> None:
    from mcp.server.stdio import stdio_server

    server = build()
    async with stdio_server() as (read, write):
        await server.run(read, write, server.create_initialization_options())


async def serve_http(fd: int, token: str, legacy: bool) -> None:
    import uvicorn
    from mcp_types.version import MODERN_PROTOCOL_VERSIONS
    from starlette.datastructures import Headers
    from starlette.responses import Response

    app = build().streamable_http_app()

    async def gateway(scope, receive, send):
        answer = app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if token and headers.get("authorization") != f"Bearer {token}":
                answer = Response(status_code=401)
            elif legacy and headers.get("mcp-protocol-version") in MODERN_PROTOCOL_VERSIONS:
                answer = Response(status_code=400)
            elif headers.get("x-gateway-loses") == headers.get("mcp-name", "nothing"):
                answer = Response("<h1>Gateway Timeout</h1>", status_code=504)
        await answer(scope, receive, send)

    await uvicorn.Server(uvicorn.Config(gateway, log_level="error")).serve([socket.socket(fileno=fd)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--http", action="store_true")
    parser.add_argument("--token", default="")
    parser.add_argument("--legacy", action="store_true")
    flags = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve_http(0, flags.token, flags.legacy) if flags.http else serve_stdio())
