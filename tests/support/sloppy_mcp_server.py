"""An MCP server over stdio, written by hand since the SDK won't break the protocol.

Its argument is JSON: `pages` of tools by cursor, `instructions`, `junk` to print before each reply, and `old` to die
at an unknown method, as `mcp` 1.9.3 does. Any tool replies with its argument `reply`.
"""

import json
import sys


def serve(pages, instructions=None, junk="", old=False):
    for line in sys.stdin:
        request = json.loads(line)
        if "id" not in request:
            continue
        params = request.get("params") or {}
        match request["method"]:
            case "initialize":
                about = {"serverInfo": {"name": "sloppy", "version": "1"}, "instructions": instructions}
                reply = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, **about}}
            case "tools/list":
                reply = {"result": pages[params.get("cursor") or ""]}
            case "tools/call":
                reply = {"result": params["arguments"]["reply"]}
            case _ if old:
                sys.exit(1)
            case _:
                reply = {"error": {"code": -32601, "message": "No such method."}}
        print(junk + json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
