"""Ways to break the product inside a worker, one for each check, to show that the check can fail."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from temporalio import activity, workflow

from benchmarks.chaos.plan import Plan
from endstop import Budget, Message, ToolResult, UserMessage
from endstop.activities import definitions
from endstop.activities.job import Host, Job
from endstop.activities.table import run_step
from endstop.loop import guards
from endstop.loop.state import State
from endstop.records.outcomes import Done, Lost, Replied
from endstop.records.steps import CallModel, CallTool
from endstop.workflows import inbox
from endstop.workflows.perform import perform

VARIABLE = "BENCHMARK_SABOTAGE"


@dataclass
class Censor:
    """A host that leaves some messages out of every conversation."""

    host: Host
    drops: Callable[[Message], bool]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.host, name)

    async def conversation(self, *arguments: Any) -> tuple[Any, list[Message]]:
        spec, messages = await self.host.conversation(*arguments)
        return spec, [message for message in messages if not self.drops(message)]


async def _wrong_outcome(job: Job, step: CallModel) -> Any:
    return Done()


async def _never_return(job: Job, step: CallModel) -> Any:
    await asyncio.Future()


async def _twice(job: Job, step: CallModel | CallTool) -> Any:
    await run_step(job, step)
    return await run_step(job, step)


async def _drop_steering(job: Job, step: CallModel) -> Any:
    censor: Any = Censor(job.host, lambda each: isinstance(each, UserMessage) and each.origin == "steering")
    return await run_step(replace(job, host=censor), step)


async def _approve_itself(job: Job, step: CallTool) -> Any:
    return await run_step(job, step.model_copy(update={"approved": True}))


async def _drop_results(job: Job, step: CallModel) -> Any:
    censor: Any = Censor(job.host, lambda each: isinstance(each, ToolResult))
    return await run_step(replace(job, host=censor), step)


async def _lose_result(job: Job, step: CallTool) -> Any:
    await run_step(job, step)
    return Lost(reason="Sabotage.")


async def _lose_first_reply(job: Job, step: CallModel) -> Any:
    outcome = await run_step(job, step)
    return Lost(reason="Sabotage.") if step.number == 1 else outcome


async def _charge_nothing(job: Job, step: CallModel) -> Any:
    if not isinstance(outcome := await run_step(job, step), Replied):
        return outcome
    usage = outcome.reply.usage.model_copy(update={"cost_usd": 0})
    return outcome.model_copy(update={"reply": outcome.reply.model_copy(update={"usage": usage})})


async def _miss_tool(job: Job, step: CallTool) -> Any:
    call = step.call.model_copy(update={"name": "missing"})
    return await run_step(job, step.model_copy(update={"call": call, "last_resort": True}))


# By the name of the check that should catch it: the kind of step, and what is done in its place.
SABOTAGES: dict[str, tuple[type, Callable[[Job, Any], Awaitable[Any]]]] = {
    "typed": (CallModel, _wrong_outcome),
    "hung": (CallModel, _never_return),
    "budget": (CallModel, _twice),
    "once": (CallTool, _twice),
    "steering": (CallModel, _drop_steering),
    "authority": (CallTool, _approve_itself),
    "conversation": (CallModel, _drop_results),
    "results": (CallTool, _lose_result),
    "repeats": (CallModel, _lose_first_reply),
    "cost": (CallModel, _charge_nothing),
    "deploys": (CallTool, _miss_tool),
    # It is the workflow that `install` breaks for these.
    "replay": (CallModel, run_step),
    "time": (CallModel, run_step),
}


def dealt_to(run_id: str, names: Sequence[str]) -> str:
    """Several sabotages take the runs in turn, so that none hides another."""
    return names[int(run_id.partition("/")[0].rpartition("-")[2]) % len(names)]


def bait(plan: Plan, names: Sequence[str]) -> Plan:
    """A short, untroubled plan that does what its sabotage breaks, so that catching it takes no luck."""
    if not names:
        return plan
    name = dealt_to(plan.id, names)
    budgets = {"cost": Budget(max_cost_usd=0.001), "time": Budget(deadline=1, max_duration=1)}
    return Plan(
        id=plan.id,
        agent=plan.agent.with_(budget=budgets.get(name, Budget()), context_window=None),
        turns=2,
        trouble=0,
        pace=3 if name in ("time", "steering") else 0,
        window=None,
        delegates=False,
        controls=((0, "steer"),) if name == "steering" else (),
        only_tool="refund" if name == "authority" else "charge",
        # Only these, or a busy machine would cut the others short before their checks could fail.
        patience=8 if name == "hung" else None,
    )


def install() -> None:
    """Put in place the sabotages that the environment names, if it names any."""
    names = os.environ.get(VARIABLE, "").split()

    async def sabotaged(job: Job, step: Any) -> Any:
        kind, instead = SABOTAGES[dealt_to(activity.info().workflow_id or "", names)]
        return await (instead if isinstance(step, kind) else run_step)(job, step)

    async def dawdling(*arguments: Any) -> Any:
        if dealt_to(workflow.info().workflow_id, names) == "replay":
            await workflow.sleep(0.001)
        return await perform(*arguments)

    tick, deadline_at = guards.tick, guards.deadline_at

    def idle_tick(state: State, now: float) -> State:
        state = tick(state, now)
        is_dealt = dealt_to(state.run.id, names) == "time"
        return state.with_(replace(state.clock, worked=0)) if is_dealt else state

    def no_deadline(state: State) -> float | None:
        return None if dealt_to(state.run.id, names) == "time" else deadline_at(state)

    if names:
        guards.tick, guards.deadline_at = idle_tick, no_deadline
        definitions.run_step, inbox.perform = sabotaged, dawdling
