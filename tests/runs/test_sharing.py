"""The rules of sharing and of the cache, with reads that a test ends by hand."""

import asyncio
import queue
from concurrent.futures import Future

import pytest

from endstop.runs.reading import sharing
from endstop.runs.reading.cache import SizedCache


class Work:
    """Each call gives the test a future, with which to end it."""

    def __init__(self):
        self.calls = queue.Queue()

    async def __call__(self):
        self.calls.put(answer := Future())
        return await asyncio.wrap_future(answer)

    async def begun(self):
        return await asyncio.to_thread(self.calls.get, timeout=60)

    async def caller(self, since=sharing.ANY_TIME, slots=None):
        task = asyncio.create_task(sharing.share_apart(self, self, since=since, slots=slots))
        await settled()
        return task


async def settled():
    """The reading loop has taken in all that this loop has asked of it."""
    for _ in range(3):
        await asyncio.sleep(0)
        await sharing.share_apart(object(), lambda: asyncio.sleep(0), since=sharing.ANY_TIME)


async def test_callers_too_late_for_a_read_share_the_next():
    work, before = Work(), sharing.now()
    early = [await work.caller(before), await work.caller(before)]
    first = await work.begun()
    late = [await work.caller(sharing.now()) for _ in range(3)]
    assert work.calls.empty()
    first.set_result("old")
    (await work.begun()).set_result("new")
    assert await asyncio.gather(*early, *late) == ["old"] * 2 + ["new"] * 3
    assert work.calls.empty()


async def test_a_failure_reaches_its_callers_and_no_later_one():
    work = Work()
    failing, late = [await work.caller(), await work.caller()], await work.caller(sharing.now())
    (await work.begun()).set_exception(OSError("down"))
    for caller in failing:
        with pytest.raises(OSError, match="down"):
            await caller
    (await work.begun()).set_result("up")
    assert await late == "up"


async def test_a_read_outlives_the_caller_that_began_it():
    work = Work()
    first, second = await work.caller(), await work.caller()
    first.cancel()
    await settled()
    (await work.begun()).set_result("answer")
    assert await second == "answer"


async def test_a_read_ends_with_its_last_caller():
    work = Work()
    (await work.caller()).cancel()
    await settled()
    assert (await work.begun()).cancelled()
    again = await work.caller()
    (await work.begun()).set_result("answer")
    assert await again == "answer"


async def test_a_read_in_a_slot_runs_on_and_one_that_waits_for_a_slot_is_dropped():
    slots, running, dropped, waiting = asyncio.Semaphore(1), Work(), Work(), Work()
    callers = [await work.caller(slots=slots) for work in (running, dropped, waiting)]
    callers[0].cancel()
    callers[1].cancel()
    await settled()
    again = await running.caller(slots=slots)
    assert waiting.calls.empty()
    (await running.begun()).set_result("first")
    (await waiting.begun()).set_result("second")
    assert (await again, await callers[2]) == ("first", "second")
    assert running.calls.empty()
    assert dropped.calls.empty()


def test_the_cache_drops_the_least_recently_used_but_never_the_newest():
    cache = SizedCache(10)
    for key in "aab":
        cache.put(key, key.upper(), 4)
    assert cache.get("a") == "A"
    cache.put("c", "C", 4)
    assert [cache.get(key) for key in "abc"] == ["A", None, "C"]
    cache.put("d", "D", 11)
    assert [cache.get(key) for key in "acd"] == [None, None, "D"]
