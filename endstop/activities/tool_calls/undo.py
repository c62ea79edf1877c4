"""The steps of an undo: finding what there is to undo, and calling one tool's `undo`."""

import asyncio
import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from endstop.activities.job import Job
from endstop.activities.tool_calls import tool as tools
from endstop.activities.tool_calls import undone
from endstop.activities.tool_calls.authorise import Arguments, authorise, validate
from endstop.activities.tool_calls.handler import execute
from endstop.activities.usercode.running import describe
from endstop.exceptions import RunNotFoundError
from endstop.records.data import clip, size
from endstop.records.effects import EffectState, OtherRun, Undoable
from endstop.records.ids import undo_ids_through
from endstop.records.limits import PROMPT_LIMIT, REASON_LIMIT
from endstop.records.messages import NEVER_RAN
from endstop.records.outcomes import Lost, Misconfigured, Reverted, ToUndo, Undid
from endstop.records.spec import UndoTarget
from endstop.records.steps import AwaitUndo, ListRestOfUndo, ListUndo, RunRef, UndoCall, Verify
from endstop.runs.reading import effects, undos
from endstop.tools.base import Tool
from endstop.tools.context import ToolContext
from endstop.tools.function import bind_by_name
from endstop.tools.secrets import without_keys

PAGE = 50
# How many seconds a sub-agent gets to end, if its parent was terminated or gave up on it.
TIME_TO_END = 300


async def list_undo(job: Job, step: ListUndo) -> ToUndo | Misconfigured:
    target = step.target
    try:
        for _ in range(TIME_TO_END):
            record = await effects.read(job.host.journal, target.run_id, target.after, one_turn=True)
            if record.has_ended:
                break
            await asyncio.sleep(1)
        else:
            return Misconfigured(message=f"Run {target.run_id!r} is still going.")
        run = await job.host.identity(target.run_id, target.after)
    except RunNotFoundError as error:
        return Misconfigured(message=str(error))
    attempt, retry_failed = (step.attempt, step.retries_failed) if isinstance(step, ListRestOfUndo) else (1, False)
    tried = undos.latest_tries(await undos.attempts(job.host.journal, target, before=attempt))
    items: list[Undoable | OtherRun] = []
    for made in reversed(record.in_order):
        is_due = undos.is_due(tried.get(made.asked.id), retry_failed=retry_failed)
        if is_due and (step.before is None or made.cursor < step.before) and (item := await _item(job, run, made)):
            if len(items) == PAGE or (items and size([*items, item]) > PROMPT_LIMIT):
                break
            items.append(item)
    if record.retried and not items and step.before != 0:
        items.append(OtherRun(cursor=0, run_id=record.retried.run_id, after=record.retried.after, agent=step.run.agent))
    items = [await _with_attempt(job, item, retry_failed) if isinstance(item, OtherRun) else item for item in items]
    expired = f"{record.missing:,} of the run's events are no longer kept, so nothing in them is undone."
    warnings = (expired,) if record.missing and step.before is None else ()
    return ToUndo(items=tuple(items), ancestors=run.ancestors, tuning=job.resources.tuning, warnings=warnings)


async def _with_attempt(job: Job, other: OtherRun, retry_failed: bool) -> OtherRun:
    number = await effects.attempt_to_await(
        job.host.journal, UndoTarget(run_id=other.run_id, after=other.after), retry_failed=retry_failed
    )
    return other.model_copy(update={"attempt": number})


async def _item(job: Job, run: RunRef, made: effects.CallRecord) -> Undoable | OtherRun | None:
    if made.child:
        return made.child.model_copy(update={"cursor": made.cursor}) if await _may_have_effects(job, made) else None
    if not made.state:
        return None
    key, tool = made.started.undo_key or run.key, None
    with suppress(Exception):  # A toolset that can't be reached is for the undo itself to report.
        tool = await tools.look_up(job, key, made.asked.name, run)
    if not (made.started.undo_key or (tool and tool.undo)):
        return None
    value = made.value
    if value is None and made.result and made.result.status == "ok" and not made.result.artifact:
        value = _json_from_text(made.result.content)
    return Undoable(
        cursor=made.cursor,
        call=made.call,
        key=key,
        is_certain=made.state == "done",
        value=value,
        is_as_run=made.value is not None or bool(made.result and made.result.status == "ok"),
        approved=made.approved,
        idempotency_key=f"{tools.idempotency_key(run, made.started.call)}:undo",
        timeout=tool.timeout if tool else 180,
        task_queue=tool.task_queue if tool else None,
    )


async def _may_have_effects(job: Job, made: effects.CallRecord) -> bool:
    """Whether a sub-agent's run needs an undo. One that isn't known to have ended may yet have effects."""
    assert made.child
    if made.result and made.result.status in ("ok", "failed", "cancelled"):
        with suppress(RunNotFoundError):
            return bool(await effects.effects(job.host.journal, made.child.run_id))
    return not (made.result and made.result.status == "not_run")


def _json_from_text(content: str) -> str:
    """If a tool had no `undo` yet when it was called, only the model's text was kept, and must stand for its value."""
    with suppress(ValueError):
        if isinstance(from_json(content), dict | list):
            return content
    return to_json(content).decode()


async def undo_call(job: Job, step: UndoCall) -> Reverted | Lost:
    effect = step.effect
    try:
        tool = await tools.look_up(job, effect.key, effect.call.name, step.run)
        if not (tool and tool.undo):
            return _not_called("undo_failed", "The worker no longer has this tool's undo.")
        asking = Verify(run=step.run, call=effect.call, approved=effect.approved)
        ctx = replace(tools.context_of(job, asking), idempotency_key=effect.idempotency_key)
        arguments = await validate(job, tool, effect.call.arguments)
        if not effect.is_as_run and isinstance(ruled := await authorise(job, asking, tool, ctx, arguments), Arguments):
            arguments = ruled
        original = replace(ctx, idempotency_key=effect.idempotency_key.removesuffix(":undo"))
        if not effect.is_certain and not await tools.verify(job, tool, original, arguments):
            return _not_called("unknown", "Nothing confirms that it happened, so it was not undone.")
        result = await job.call(partial(_result, tool.undo, effect), "The validator of the result")
    except Exception as error:
        state: EffectState = "undo_failed" if effect.is_certain else "unknown"
        return _not_called(state, without_keys(f"Its undo couldn't be called. {describe(error)}"))
    ran = await execute(job, _Undo(tool, result), ctx, arguments, effect.timeout)
    if isinstance(ran, Lost):
        return ran
    if ran.status == "ok":
        return Reverted(state="undone", may_have_run=True)
    detail = clip(without_keys(f"[{ran.status}] {ran.value}"), REASON_LIMIT)
    return Reverted(state="undo_failed", detail=detail, may_have_run=ran.status not in NEVER_RAN)


def _not_called(state: EffectState, detail: str) -> Reverted:
    return Reverted(state=state, detail=detail, may_have_run=False)


async def await_undo(job: Job, step: AwaitUndo) -> Undid:
    """What any attempt undid stands, while only the last one's warnings are still news."""
    results = [await job.host.result(id) for id in undo_ids_through(step.run_id)]
    ended = results[-1]
    failure = (f"The undo {step.run_id} ended with {ended.ending}: {ended.error.message}",) if ended.error else ()
    names = tuple(dict.fromkeys(name for result in results for name in result.undone))
    target = (await job.host.final_request(step.run_id)).undo if names else None
    calls, untrusted = await undone.quoted(job, target) if target else ((), ())
    return Undid(undone=names, warnings=(*failure, *ended.warnings), quoted=calls, untrusted=untrusted)


def _result(undo: Callable[..., Any], effect: Undoable) -> Any:
    """What the handler returned, in the type that `undo` asks for."""
    if "result" not in inspect.signature(undo).parameters or effect.value in (None, "null"):
        return None
    if not effect.value:
        raise ValueError("the call's result was too large to keep")
    hint = Any
    with suppress(NameError, TypeError):
        hint = typing.get_type_hints(undo).get("result", Any)
    return TypeAdapter(hint).validate_json(effect.value)


class _Undo(Tool):
    """A tool's `undo`, to be run by the rules of a tool that isn't idempotent."""

    def __init__(self, tool: Tool, result: Any) -> None:
        super().__init__(tool.schema)
        self.name, self._tool, self._result = f"{tool.name}'s undo", tool, result

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._tool.validate(arguments)

    def bind(self, ctx: ToolContext, arguments: dict[str, Any]) -> Callable[[], Any]:
        assert self._tool.undo
        return bind_by_name(self._tool.undo, ctx, {"result": self._result} | arguments)
