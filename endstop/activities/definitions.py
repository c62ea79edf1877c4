"""The steps as Temporal activities. Each heartbeats by itself, with the text that it has streamed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from temporalio import activity
from temporalio.common import RawValue

from endstop.activities.host import TemporalHost
from endstop.activities.job import Job, Output, Resources
from endstop.activities.table import STEPS, run_step
from endstop.records import steps as do
from endstop.records.data import Data, clean
from endstop.workflows import carry
from endstop.workflows.wire import Beat, pack, unpack

# Watchers poll several times a second, so they only need the end of the text.
TAIL = 8_000

Activity = Callable[[RawValue], Awaitable[RawValue]]


def define(resources: Resources, host: TemporalHost, interval: float) -> list[Activity]:
    def for_step(kind: type[do.Payload]) -> Activity:
        @activity.defn(name=kind.activity)
        async def run(raw: RawValue) -> RawValue:
            step, job = unpack(kind, raw), Job(resources, host)
            with _heartbeats(interval, lambda: _beat(step, job.output)):
                return pack(await run_step(job, step))

        return run

    @activity.defn(name=carry.ACTIVITY)
    async def carry_over(raw: RawValue) -> RawValue:
        with _heartbeats(interval, Beat):
            return pack(await host.carry(activity.info().workflow_id or "", unpack(carry.CarryRequest, raw)))

    return [*map(for_step, STEPS), carry_over]


@contextmanager
def _heartbeats(interval: float, details: Callable[[], Any]) -> Iterator[None]:
    """The first is sent only after `interval`, so a quick step costs none."""
    loop = asyncio.get_running_loop()

    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        timer = loop.call_later(interval, beat)
        activity.heartbeat(pack(details()))

    timer = loop.call_later(interval, beat)
    try:
        yield
    finally:
        timer.cancel()


def _beat(step: Data, output: Output) -> Beat:
    offset, text = output.tail(TAIL)
    if isinstance(step, do.CallModel):
        return Beat(step=step.number, offset=offset, text=clean(text))
    if isinstance(step, do.CallTool):
        return Beat(call_id=step.call.id, attempt=step.attempt, offset=offset, text=clean(text))
    return Beat()
