"""The tools of nine real MCP servers, which NOTICE credits, and the model-labelled queries for them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from endstop.tools.base import Tool, Toolset
from endstop.tools.mcp.server import MCPTool

FOLDER = Path(__file__).parent


class Query(NamedTuple):
    part: str
    text: str
    right: frozenset[str]


class Recorded(Toolset):
    """A server's recorded list, as an `MCPServer` offers it. A call reaches no server."""

    def __init__(self, name: str, rows: Sequence[dict[str, Any]], *, deferred: bool) -> None:
        super().__init__(name)
        self.listed = [
            MCPTool(f"{name}__{row['name']}", row["description"], row["schema"], _not_called, deferred=deferred)
            for row in rows
        ]

    async def tools(self) -> Sequence[Tool]:
        return self.listed

    async def close(self) -> None:
        """There is no connection."""


async def _not_called(arguments: dict[str, Any]) -> None:
    raise AssertionError("Only the descriptions of these tools were recorded.")


def servers(*, deferred: bool) -> list[Recorded]:
    rows: dict[str, list[dict[str, Any]]] = {}
    for row in map(json.loads, (FOLDER / "servers.jsonl").read_text().splitlines()):
        rows.setdefault(row["server"], []).append(row)
    return [Recorded(name, sorted(own, key=lambda row: row["name"]), deferred=deferred) for name, own in rows.items()]


def queries() -> list[Query]:
    rows = [line.split("\t") for line in (FOLDER / "queries.tsv").read_text().splitlines() if not line.startswith("#")]
    return [Query(part, text, frozenset(right.split())) for part, text, right in rows]
