"""Ways to break the product inside a worker, one for each check, to show that the check can fail."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from temporalio import activity, workflow

from benchmarks.chaos.agents import HOST
from benchmarks.chaos.books import sabotage as of_books
from benchmarks.chaos.chat_plan import TOO_LATE, ChatPlan, Line, is_chat, text_of
from benchmarks.chaos.plan import Plan, Tenant
from benchmarks.chaos.rate_limit import SCARCE
from benchmarks.chaos.trip_plan import Stop, TripPlan, is_trip
from benchmarks.chaos.wrong_key import LOCKED
from endstop import Budget, Message, ToolResult, UserMessage
from endstop.activities.job import Host, Job, Supervisor
from endstop.activities.table import run_step
from endstop.activities.temporal import definitions
from endstop.loop import decisions, guards
from endstop.loop.state import State
from endstop.records.ids import call_of_item
from endstop.records.outcomes import Done, Inherited, Lost, Replied, Reverted, ToUndo
from endstop.records.signals import Decision
from endstop.records.steps import CallModel, CallTool, Inherit, ListUndo, Rehearse, UndoCall
from endstop.workflows import inbox
from endstop.workflows.perform import perform

VARIABLE = "BENCHMARK_SABOTAGE"


@dataclass
class Censor:
    """A host that changes the messages of every conversation."""

    host: Host
    edit: Callable[[list[Message]], list[Message]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.host, name)

    async def conversation(self, *arguments: Any) -> tuple[Any, list[Message]]:
        spec, messages = await self.host.conversation(*arguments)
        return spec, self.edit(list(messages))


async def _without(job: Job, step: CallModel, drops: Callable[[Message], bool]) -> Any:
    censor: Any = Censor(job.host, lambda messages: [each for each in messages if not drops(each)])
    return await run_step(replace(job, host=censor), step)


def _rewording(change: Callable[[list[str]], list[str]]) -> Callable[[Job, CallModel], Awaitable[Any]]:
    """A model call at which `change` gives new texts for a chat's messages, one for each."""

    def edit(messages: list[Message]) -> list[Message]:
        said = {at: each.text for at, each in enumerate(messages) if isinstance(each, UserMessage)}
        for at, text in zip(said, change(list(said.values())), strict=True):
            messages[at] = messages[at].model_copy(update={"text": text})
        return messages

    async def call_model(job: Job, step: CallModel) -> Any:
        censor: Any = Censor(job.host, edit)
        return await run_step(replace(job, host=censor), step)

    return call_model


def _with_the_late_one(texts: list[str]) -> list[str]:
    return [*texts[:-1], texts[-1] + text_of(activity.info().workflow_id or "", TOO_LATE)]


async def _wrong_outcome(job: Job, step: CallModel) -> Any:
    return Done()


async def _never_return(job: Job, step: CallModel) -> Any:
    await asyncio.Future()


async def _twice(job: Job, step: CallModel | CallTool | UndoCall) -> Any:
    await run_step(job, step)
    return await run_step(job, step)


async def _drop_steering(job: Job, step: CallModel) -> Any:
    return await _without(job, step, lambda each: isinstance(each, UserMessage) and each.origin == "steering")


async def _approve_itself(job: Job, step: CallTool) -> Any:
    return await run_step(job, step.model_copy(update={"approved": True}))


async def _drop_results(job: Job, step: CallModel) -> Any:
    return await _without(job, step, lambda each: isinstance(each, ToolResult))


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


async def _as_if_alone(job: Job, step: CallModel) -> Any:
    """With no supervisor, a call neither waits in the queue nor goes to another worker."""
    return await run_step(replace(job, supervisor=Supervisor()), step)


async def _as_if_unlabelled(job: Job, step: CallModel) -> Any:
    job.payer = job.payer._replace(account=job.payer.account.model_copy(update={"labels": {}}))
    return await run_step(job, step)


async def _claim_undone(job: Job, step: UndoCall) -> Any:
    return Reverted(state="undone")


async def _oldest_first(job: Job, step: ListUndo) -> Any:
    if not isinstance(outcome := await run_step(job, step), ToUndo):
        return outcome
    # The next page would begin before the newest, and so list the others again.
    return outcome.model_copy(update={"items": outcome.items[::-1] if step.before is None else ()})


async def _inherit_only_the_task(job: Job, step: Inherit) -> Any:
    outcome = await run_step(job, step)
    return Inherited(messages=outcome.messages[:1], more=False) if isinstance(outcome, Inherited) else outcome


async def _call_in_earnest(job: Job, step: Rehearse) -> Any:
    return await run_step(job, CallTool(**{name: getattr(step, name) for name in CallTool.model_fields}))


# The kind of step, and what is done in its place.
Sabotage = tuple[type, Callable[[Job, Any], Awaitable[Any]]]

# By the name of the check that should catch it.
OF_RUNS: dict[str, Sabotage] = {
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
    "limit": (CallModel, _as_if_alone),
    "keys": (CallModel, _as_if_alone),
    "quota": (CallModel, _as_if_unlabelled),
    # It is the workflow that `install` breaks for these.
    "replay": (CallModel, run_step),
    "time": (CallModel, run_step),
    "decisions": (CallModel, run_step),
}
OF_CHATS: dict[str, Sabotage] = {
    "arrived": (CallModel, _rewording(lambda texts: ["Lost." if at == 1 else each for at, each in enumerate(texts)])),
    "doubled": (CallModel, _rewording(lambda texts: [texts[0] * 2, *texts[1:]])),
    "order": (CallModel, _rewording(lambda texts: [*reversed(texts[:2]), *texts[2:]])),
    # Only one request is changed, so the order that the model is left with is right.
    "stable": (CallModel, _rewording(lambda texts: texts[::-1] if len(texts) == 2 else texts)),
    "refused": (CallModel, _rewording(_with_the_late_one)),
    "turns": (CallModel, _wrong_outcome),
}
OF_TRIPS: dict[str, Sabotage] = {
    "effects": (UndoCall, _claim_undone),
    "undos": (UndoCall, _twice),
    "newest": (ListUndo, _oldest_first),
    "retries": (Inherit, _inherit_only_the_task),
    "forks": (Rehearse, _call_in_earnest),
}
# These are dealt to runs too, and break no step. "sealed" needs a run that is encrypted.
OF_BOOKS: dict[str, Sabotage] = dict.fromkeys(
    ("ledger", "tokens", "bill", "told", "signed", "sealed", "archive", "deleted"), (CallModel, run_step)
)
SABOTAGES = OF_RUNS | OF_BOOKS | OF_CHATS | OF_TRIPS


def dealt_to(run_id: str, names: Sequence[str]) -> str:
    """Several sabotages take the runs in turn, and others the chats or the trips, so that none hides another."""
    kind = OF_CHATS if is_chat(run_id) else OF_TRIPS if is_trip(run_id) else OF_RUNS | OF_BOOKS
    names = [name for name in names if name in kind] or [""]
    return names[int(run_id.partition("/")[0].rpartition("-")[2]) % len(names)]


def bait(plan: Plan, names: Sequence[str]) -> Plan:
    """A short, untroubled plan that does what its sabotage breaks, so that catching it takes no luck."""
    if not names:
        return plan
    name = dealt_to(plan.id, names)
    budgets = {"cost": Budget(max_cost_usd=0.001), "time": Budget(deadline=1, max_duration=1)}
    agent = plan.agent.with_(budget=budgets.get(name, Budget()), context_window=None)
    if name == "keys":
        agent = agent.with_(model=LOCKED, fallbacks=[])
    return Plan(
        id=plan.id,
        agent=agent.with_(model=SCARCE, fallbacks=[], budget=Budget(max_llm_retries=1)) if name == "limit" else agent,
        turns=0 if name in OF_BOOKS else 2,
        trouble=0,
        pace=3 if name in ("time", "steering") else 0,
        window=None,
        delegates=False,
        controls=((0, "steer"),) if name == "steering" else (),
        only_tool="refund" if name in ("authority", "decisions") else "charge",
        # Only these, or a busy machine would cut the others short before their checks could fail.
        patience=8 if name == "hung" else None,
        tenant=Tenant("baited", 0.001) if name == "quota" else None,
    )


def bait_chat(plan: ChatPlan, names: Sequence[str]) -> ChatPlan:
    """With the farewell, that is three messages in a known order, each with a request of its own."""
    return ChatPlan(plan.id, HOST.name, senders=((Line("a0"), Line("a1")),)) if names else plan


def bait_trip(plan: TripPlan, names: Sequence[str]) -> TripPlan:
    """One booking, or two for an order, then an error, and only what its sabotage breaks."""
    if not names:
        return plan
    name = dealt_to(plan.id, names)
    stops = (Stop("book"),) * (2 if name == "newest" else 1)
    return TripPlan(
        plan.id,
        stops,
        wall=len(stops),
        undo="by hand after the retry" if name in ("retries", "forks") else "on error",
        is_retried=name == "retries",
        fork_step=1 if name == "forks" else None,
    )


def install() -> None:
    """Put in place the sabotages that the environment names, if it names any."""
    names = os.environ.get(VARIABLE, "").split()

    async def sabotaged(job: Job, step: Any) -> Any:
        kind, instead = SABOTAGES.get(dealt_to(activity.info().workflow_id or "", names), (object, run_step))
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

    receive = decisions.receive

    def by_call_alone(state: State, decision: Decision, **options: Any) -> State:
        meant = [item.pending.id for item in state.people.asks if item.pending.call_id == call_of_item(decision.id)]
        if meant and dealt_to(state.run.id, names) == "decisions":
            decision = decision.model_copy(update={"id": meant[0]})
        return receive(state, decision, **options)

    if names:
        of_books.install(lambda run_id: dealt_to(run_id, names))
        decisions.receive = by_call_alone
        guards.tick, guards.deadline_at = idle_tick, no_deadline
        definitions.run_step, inbox.perform = sabotaged, dawdling
