"""What a tab of the console asks for, how often, and what the answer must be."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import aiohttp

from benchmarks.support.process import BenchmarkError


@dataclass
class Owned:
    """The ids of the runs that one caller may see."""

    runs: set[str] = field(default_factory=set)
    waiting: set[str] = field(default_factory=set)
    chats: set[str] = field(default_factory=set)


class Request(NamedTuple):
    """It is made when its tab opens, and then `every` so many seconds."""

    path: str
    query: dict[str, str | int]
    every: float
    is_right: Callable[[Any, Owned], bool]


def _lists(ids: list[str], own: set[str], limit: int) -> bool:
    return set(ids) <= own and len(set(ids)) == len(ids) == min(limit, len(own))


def _runs(every: float, which: str, **query: Any) -> Request:
    def is_right(answer: Any, own: Owned) -> bool:
        return _lists([run["id"] for run in answer["runs"]], getattr(own, which), query["limit"])

    return Request("runs", query, every, is_right)


def requests(screen: str) -> list[Request]:
    since = (datetime.now(UTC) - timedelta(days=7)).isoformat()
    agents = Request("agents", {}, 86_400, lambda answer, _: "asking" in answer["agents"])
    inbox = Request(
        "pending",
        {"limit": 100},
        2,
        lambda got, own: _lists([each["run_id"] for each in got["items"]], own.waiting, 100),
    )
    totals = Request(
        "usage",
        {"since": since, "by": "day"},
        20,
        lambda got, own: sum(r["runs"] for r in got["rows"]) == len(own.runs),
    )
    return {
        "inbox": [agents, inbox],
        "runs and totals": [agents, _runs(4, "runs", since=since, top_level="true", limit=25), totals],
        "chat": [agents, _runs(30, "chats", state="idle", limit=30), _runs(30, "runs", top_level="true", limit=100)],
    }[screen]


async def tab(http: aiohttp.ClientSession, token: str, own: Owned, screen: str, seconds: float) -> list[float]:
    """Keep a screen open for so long. Return how long each of its replies took."""
    took: list[float] = []
    closes_at = time.monotonic() + seconds

    async def keep_fresh(request: Request) -> None:
        # Tabs that opened together drift apart, and requests that come apart are the harder to share.
        drift = random.uniform(0, 2)
        while True:
            began = time.monotonic()
            async with http.get(f"/v1/{request.path}", params=request.query, headers=bearer(token)) as response:
                answer = await response.json()
            took.append(time.monotonic() - began)
            if not (response.ok and request.is_right(answer, own)):
                raise BenchmarkError(f"{token} got a wrong answer from {request.path}: {answer!r:.500}")
            if (next_at := max(began + request.every + drift, time.monotonic())) >= closes_at:
                return
            drift = 0
            await asyncio.sleep(next_at - time.monotonic())

    await asyncio.gather(*map(keep_fresh, requests(screen)))
    return took


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}
