"""What a worker holds for many large conversations that are idle, and what it costs to wake one that it has let go."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.conversations.agents import REMEMBERER
from benchmarks.conversations.sleeping import for_each
from benchmarks.conversations.talking import AGENTS, SHORT_BYTES, exchange
from benchmarks.support.report import figure, progress, spread, table
from benchmarks.support.rig import Rig

QUEUE = "idle"
WAVE = 20
WOKEN = 20


class Load(NamedTuple):
    """`cached_bytes` is the worker's `max_cached_bytes`, or None for its default."""

    conversations: int
    size: int
    messages: int
    cached_bytes: int | None
    most_bytes: int


async def idle_conversations(rig: Rig, load: Load) -> tuple[str, bool]:
    """The report, and whether the worker stayed within `most_bytes` throughout."""
    options = {"max_cached_bytes": load.cached_bytes} if load.cached_bytes else {}
    worker, client = await rig.worker(QUEUE, AGENTS, **options), rig.client(QUEUE)
    await exchange(client.conversation("warm-up", REMEMBERER.name), 1, SHORT_BYTES)
    empty = peak = worker.memory

    async def fill(id: str) -> None:
        nonlocal peak
        for number in range(1, load.messages + 1):
            await exchange(client.conversation(id, REMEMBERER.name), number, load.size // load.messages)
            peak = max(peak, worker.memory)

    async def wake(ids: Sequence[str], number: int) -> list[str]:
        nonlocal peak
        cpu = worker.cpu
        times = [await exchange(client.conversation(id, REMEMBERER.name), number, SHORT_BYTES) for id in ids]
        peak = max(peak, worker.memory)
        return [spread([1000 * each for each in times]), figure(1000 * (worker.cpu - cpu) / len(ids))]

    ids, began = [f"idle-{number}" for number in range(load.conversations)], time.monotonic()
    for start in range(0, len(ids), 10 * WAVE):
        await for_each(fill, part := ids[start : start + 10 * WAVE])
        progress(f"{start + len(part):,} conversations, {worker.memory / 1e6:.0f} MB, {time.monotonic() - began:.0f} s")
    held = worker.memory
    # The oldest are the first to leave the cache, and their first message brings them back.
    wakes = [
        ["the first after a long rest", *await wake(ids[:WOKEN], load.messages + 1)],
        ["the next", *await wake(ids[:WOKEN], load.messages + 2)],
    ]
    await worker.end()
    is_met = peak <= load.most_bytes
    memory = table(
        ("worker's MB with none", "with all idle", "at its peak", f"at most {load.most_bytes / 1e6:,.0f} MB"),
        [[*(f"{size / 1e6:,.0f}" for size in (empty, held, peak)), "met" if is_met else "MISSED"]],
    )
    waking = table(("a message to one of the oldest", "ms from send to result", "worker's CPU ms"), wakes)
    each = load.size // load.messages
    title = f"{load.conversations:,} idle conversations of {load.size:,} bytes, in messages of {each:,}"
    return f"{title}\n\n{memory}\n\n{waking}", is_met
