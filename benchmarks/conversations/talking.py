"""One conversation, a message at a time: what it stores, and what each message costs as it grows long."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.conversations.agents import FORGETTER, TALKER, Model, message, reply
from benchmarks.support.history import Execution, executions
from benchmarks.support.process import BenchmarkError
from benchmarks.support.report import figure, progress, table
from benchmarks.support.rig import Rig
from endstop.runs.handles.conversation import Conversation

AGENTS = "benchmarks.conversations.agents"
LARGE_MESSAGES, LARGE_BYTES, TARGET_BYTES = 100, 10_000, 4_000_000
SHORT_BYTES = 100
# "Around" a message is this many of them. The first few are left out, since they warm the worker up.
SPAN, WARM_UP = 10, 5


class Mark(NamedTuple):
    """The totals when a message had been answered. `seconds` counts only the time from send to result."""

    stored: int
    events: int
    cpu: float
    seconds: float
    executions: int


async def exchange(chat: Conversation[Any], number: int, size: int) -> float:
    text, began = message(number, size), time.monotonic()
    result = await (await chat.send(text)).result()
    if result.parsed != reply(number):
        raise BenchmarkError(f"Message {number} of {chat.id} ended with {result.error or result.parsed!r}.")
    return time.monotonic() - began


async def large_messages(rig: Rig) -> str:
    worker, rows = await rig.worker("large", AGENTS), []
    for way, agent in (("name", TALKER.name), ("config", TALKER)):
        chat = rig.client("large").conversation(f"by-{way}", agent)
        for number in range(1, LARGE_MESSAGES + 1):
            await exchange(chat, number, LARGE_BYTES)
        found = await executions(rig.temporal, chat.id)
        stored, events = sum(each.size for each in found), sum(each.events for each in found)
        verdict = "met" if stored <= TARGET_BYTES else "MISSED"
        rows.append((way, f"{stored:,}", f"{events:,}", len(found), verdict))
    await worker.end()
    head = ("started by", "bytes stored", "events", "executions", f"at most {TARGET_BYTES:,} bytes")
    return f"{LARGE_MESSAGES} messages of {LARGE_BYTES:,} bytes\n\n{table(head, rows)}"


async def many_messages(rig: Rig, model: Model, count: int) -> str:
    worker, chat = await rig.worker("many", AGENTS), rig.client("many").conversation("many", FORGETTER.name)
    marks, summaries = [Mark(0, 0, worker.cpu, 0, 1)], model.summaries
    found: list[Execution] = []
    for number in range(1, count + 1):
        seconds = marks[-1].seconds + await exchange(chat, number, SHORT_BYTES)
        found = await executions(rig.temporal, chat.id, known=found[:-1])
        stored, events = sum(each.size for each in found), sum(each.events for each in found)
        marks.append(Mark(stored, events, worker.cpu, seconds, len(found)))
        if number % 100 == 0:
            progress(f"{number:,} messages")
    await worker.end()
    title = (
        f"{count:,} messages of {SHORT_BYTES} bytes, with a window of {FORGETTER.context_window:,} tokens: "
        f"{model.summaries - summaries} summaries, {len(found)} executions, "
        f"{marks[-1].stored:,} bytes and {marks[-1].events:,} events in all"
    )
    return f"{title}\n\n{_costs(marks)}"


def _costs(marks: Sequence[Mark]) -> str:
    count = len(marks) - 1
    rows = _compare(marks, "", (WARM_UP, WARM_UP + SPAN), (count - SPAN, count))
    # From one continue-as-new to the next, so that each stretch pays for exactly one.
    ends = [at for at in range(1, count + 1) if marks[at].executions > marks[at - 1].executions]
    if len(ends) > 1:
        rows += _compare(marks, ", a whole execution", (0, ends[0]), (ends[-2], ends[-1]))
    rows.append(["all", *map(figure, _each(marks, 0, count))])
    return table(("messages", "bytes each", "events each", "worker's CPU ms each", "ms from send to result"), rows)


def _compare(marks: Sequence[Mark], label: str, early: tuple[int, int], late: tuple[int, int]) -> list[list[str]]:
    rows = [
        [f"{after + 1:,} to {last:,}{label}", *map(figure, _each(marks, after, last))] for after, last in (early, late)
    ]
    pairs = zip(_each(marks, *early), _each(marks, *late), strict=True)
    return [*rows, ["ratio", *(figure(then / first) for first, then in pairs)]]


def _each(marks: Sequence[Mark], after: int, last: int) -> list[float]:
    a, b = marks[after], marks[last]
    totals = (b.stored - a.stored, b.events - a.events, 1000 * (b.cpu - a.cpu), 1000 * (b.seconds - a.seconds))
    return [total / (last - after) for total in totals]
