"""How often `find_tools` gives the right one of 150 real tools, and how much smaller deferring them makes a request."""

import argparse
import asyncio
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.support.report import table
from benchmarks.tool_search.catalogue import Query, queries, servers
from endstop import AgentConfig
from endstop.records.spec import FIND_TOOLS, ToolSpec
from endstop.testing import run_in_memory
from endstop.tools import finder
from tests.support.provider import MODELS, Provider, call, say

# The most that a request with deferred tools may be, as a share of one without.
TARGET = 0.2
TASK = "Help me with my work."


class Search(NamedTuple):
    query: Query
    hits: Sequence[ToolSpec]

    def is_right_within(self, places: int) -> bool:
        return any(hit.name in self.query.right for hit in self.hits[:places])


class Sizes(NamedTuple):
    """The bytes of a request's body: with no tool deferred, and then before and after each of some searches."""

    whole: int
    first: int
    after: Sequence[int]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.tool_search", description=__doc__)
    parser.add_argument("--misses", action="store_true", help="list the misses of the tuning part")
    return parser.parse_args()


def search_all() -> list[Search]:
    schemas = [tool.schema for server in servers(deferred=True) for tool in server.listed]
    tools = [ToolSpec(**dict(schema), timeout=1, deferred=True) for schema in schemas]
    if unknown := {name for query in queries() for name in query.right} - {tool.name for tool in tools}:
        sys.exit(f"A query's label names {min(unknown)!r}, which no server has.")
    return [Search(query, finder.hits(tools, query.text)) for query in queries()]


async def sizes(provider: Provider, model: str, searches: Sequence[Search]) -> Sizes:
    async def sent(*, deferred: bool) -> list[int]:
        before = len(provider.requests)
        result = await run_in_memory(AgentConfig(name="desk", model=model, tools=servers(deferred=deferred)), TASK)
        assert result.error is None, result.error
        return [request.size for request in provider.requests[before:]]

    provider.script(say("Done."))
    [whole], first, after = await sent(deferred=False), 0, []
    for search in searches:
        provider.script(call(FIND_TOOLS, query=search.query.text), say("Done."))
        first, second = await sent(deferred=True)
        assert second - first > 0.8 * sum(hit.size for hit in search.hits), "What was found wasn't sent."
        after.append(second)
    return Sizes(whole, first, after)


def accuracy(searches: Sequence[Search]) -> str:
    rows = []
    for part in ("held out", "tuning"):
        own = [each for each in searches if each.query.part == part]
        right = [sum(each.is_right_within(places) for each in own) for places in (1, 5)]
        rows.append([part, len(own), *(f"{count} ({count / len(own):.0%})" for count in right)])
    return table(["model-labelled queries", "count", "a right tool is first", "among the first five"], rows)


async def main(options: argparse.Namespace) -> int:
    searches = search_all()
    print(accuracy(searches), flush=True)
    for each in searches if options.misses else ():
        if each.query.part == "tuning" and not each.is_right_within(5):
            print(f"{each.query.text}: {', '.join(hit.name for hit in each.hits)}")
    by_size = sorted(searches, key=lambda each: sum(hit.size for hit in each.hits))
    chosen = [by_size[len(by_size) // 2], by_size[-1]]
    with Provider() as provider:
        os.environ.update(provider.env)
        measured = {api: await sizes(provider, model, chosen) for api, model in MODELS.items()}
    rows = [
        [api, f"{whole:,}", *(f"{size:,} ({size / whole:.1%})" for size in (first, *after))]
        for api, (whole, first, after) in measured.items()
    ]
    head = ["a request's bytes", "none deferred", "all deferred", "after the median search", "after the largest"]
    print(f"\n{table(head, rows)}")
    return 1 if any(max(each.after) > TARGET * each.whole for each in measured.values()) else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(parse())))
