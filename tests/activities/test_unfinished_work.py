"""A tool is `ok` only if its work was done."""

import asyncio
import contextlib
import functools
import itertools

import pytest

from endstop import tool
from endstop.testing import call
from endstop.tools.base import OutcomeUnknownError


def rows():
    yield 1
    yield 2


def breaks():
    yield 1
    raise ConnectionError("gone")


async def async_rows():
    yield 1
    yield 2


async def async_breaks():
    yield 1
    raise ConnectionError("gone")


async def later():
    return [1, 2]


@contextlib.contextmanager
def managed():
    yield


def returning(make, *, is_async=False, **options):
    async def async_work():
        return make()

    return tool(name="work", **options)(async_work if is_async else lambda: make())


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("make", [rows, async_rows, later, lambda: map(int, "12")])
async def test_returned_work_is_done(results_of, make, is_async):
    [result] = await results_of([returning(make, is_async=is_async)], call("work"))
    assert (result.status, result.content) == ("ok", "[1,2]")


@pytest.mark.filterwarnings("ignore:coroutine 'later' was never awaited")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (breaks, "ConnectionError: gone"),
        (async_breaks, "ConnectionError: gone"),
        (lambda: {"rows": breaks()}, "ConnectionError: gone"),
        (lambda: {"rows": async_rows()}, "never ran"),
        (lambda: [later()], "never ran"),
        (managed, "never ran"),
        (itertools.count, "more than 1,000,000 items"),
    ],
)
async def test_work_that_failed_or_never_ran_is_not_ok(results_of, make, words):
    [result] = await results_of([returning(make)], call("work"))
    assert (result.status, words in result.content) == ("failed", True)


async def test_a_generator_behind_a_decorator_is_run(results_of):
    @functools.wraps(async_rows)
    def decorated():
        return async_rows()

    [result] = await results_of([tool(decorated)], call("async_rows"))
    assert result.content == "[1,2]"


@pytest.mark.parametrize(
    ("error", "status"), [(KeyError("sku"), "failed"), (OutcomeUnknownError("sku"), "outcome_unknown")]
)
async def test_a_task_groups_errors_are_told(results_of, error, status):
    async def fail():
        raise error

    async def work():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    [result] = await results_of([tool(work)], call("work"))
    assert (result.status, f"{type(error).__name__}: {error}" in result.content) == (status, True)
