"""The steps as Temporal activities."""

from collections.abc import Awaitable, Callable

from temporalio import activity
from temporalio.common import RawValue

from endstop.activities.job import Job, Resources
from endstop.activities.lifecycle import stores
from endstop.activities.table import STEPS, run_step
from endstop.activities.temporal.codecs import CodecCheck
from endstop.activities.temporal.host import TemporalHost
from endstop.activities.temporal.keeper import Keeper
from endstop.records import ids
from endstop.records import steps as do
from endstop.records.forgetting import Forget
from endstop.telemetry import meters
from endstop.workflows import carry, forget
from endstop.workflows.wire import pack, unpack

Activity = Callable[[RawValue], Awaitable[RawValue]]


def define(resources: Resources, host: TemporalHost, keeper: Keeper, codec: CodecCheck) -> list[Activity]:
    def for_step(kind: type[do.Payload]) -> Activity:
        @activity.defn(name=kind.activity)
        async def run(raw: RawValue) -> RawValue:
            codec.refuse_if_encoded(raw)
            step, job = unpack(kind, raw), Job(resources, host, run_id=activity.info().workflow_id or "")
            if activity.info().is_local:
                return pack(await run_step(job, step))
            _measure_delay(activity.info())
            return await keeper.keep(job, step, lambda: run_step(job, step))

        return run

    @activity.defn(name=carry.ACTIVITY)
    async def carry_over(raw: RawValue) -> RawValue:
        codec.refuse_if_encoded(raw)
        request, run_id = unpack(carry.CarryRequest, raw), activity.info().workflow_id or ""
        return await keeper.keep(Job(resources, host), request, lambda: host.carry(run_id, request))

    @activity.defn(name=forget.ACTIVITY)
    async def forget_runs(raw: RawValue) -> RawValue:
        return pack(await stores.forget(Job(resources, host), unpack(Forget, raw), forget.TIMEOUT.total_seconds()))

    return [*map(for_step, STEPS), carry_over, forget_runs]


def _measure_delay(info: activity.Info) -> None:
    """Both times are the server's. A private task queue's name is new for each run, and would be a new series."""
    queue = "private" if ids.is_private_queue(info.task_queue) else info.task_queue
    delay = info.started_time - info.current_attempt_scheduled_time
    meters.step_began(info.activity_type, queue, delay.total_seconds())
