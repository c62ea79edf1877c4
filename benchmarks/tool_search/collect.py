"""Writes `servers.jsonl` anew, from the servers' own answers to `tools/list`. No tool is called.

Install the packages that the file names with `npm install --ignore-scripts` in some folder, and give that folder.
The servers need no network for this, so on Linux run it under `unshare -rn`.
"""

import asyncio
import json
import sys
from pathlib import Path

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

CATALOGUE = Path(__file__).with_name("servers.jsonl")
# Each server's package and arguments.
SERVERS = {
    "github": ["@modelcontextprotocol/server-github"],
    "gitlab": ["@modelcontextprotocol/server-gitlab"],
    "files": ["@modelcontextprotocol/server-filesystem", "."],
    "memory": ["@modelcontextprotocol/server-memory"],
    "slack": ["@modelcontextprotocol/server-slack"],
    "maps": ["@modelcontextprotocol/server-google-maps"],
    "browser": ["@playwright/mcp", "--caps=vision,pdf"],
    "notion": ["@notionhq/notion-mcp-server"],
    "hubspot": ["@hubspot/mcp-server"],
}
# Some don't start unless these are set, to anything.
NEEDED = "GITLAB_PERSONAL_ACCESS_TOKEN SLACK_BOT_TOKEN SLACK_TEAM_ID GOOGLE_MAPS_API_KEY PRIVATE_APP_ACCESS_TOKEN"


async def listed(folder: Path, server: str) -> list[dict[str, object]]:
    package, *arguments = SERVERS[server]
    home = folder / "node_modules" / package
    about = json.loads((home / "package.json").read_text())
    program = StdioServerParameters(
        command="node",
        args=[str(home / next(iter(about["bin"].values()))), *arguments],
        env=dict.fromkeys(NEEDED.split(), "none"),
        cwd=folder,
    )
    async with stdio_client(program) as streams, ClientSession(*streams) as session:
        await session.initialize()
        tools = (await session.list_tools()).tools
    source = {"server": server, "package": f"{package}@{about['version']}"}
    return [
        source | {"name": each.name, "description": each.description, "schema": each.input_schema} for each in tools
    ]


if __name__ == "__main__":
    rows = [row for server in SERVERS for row in asyncio.run(listed(Path(sys.argv[1]).resolve(), server))]
    CATALOGUE.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
