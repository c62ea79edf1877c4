"""Whether a valid call may run: the policies rule on it, then the tool's own `approval`."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from endstop.activities.job import Job
from endstop.activities.tool_calls.earlier import EarlierCalls, earlier_calls
from endstop.activities.usercode.running import describe
from endstop.agent.authority import Allow, Ask, Deny, Policy, Rewrite, ToolCall
from endstop.models.lenient import dumps
from endstop.records.data import clip, digest, size
from endstop.records.limits import PAYLOAD_LIMIT, REASON_LIMIT, TEXT_LIMIT
from endstop.records.outcomes import NeedsPerson, Ruled
from endstop.records.steps import CallStep, Verify
from endstop.tools.arguments import decode_arguments
from endstop.tools.base import InvalidArgumentsError, Pinned, Tool
from endstop.tools.context import ToolContext
from endstop.tools.finder import find_tools
from endstop.tools.function import bind_by_name

# Arguments of fewer characters are validated on the worker's own loop, which saves a thread for most calls.
SHORT_ARGUMENTS = 10_000


class DeniedError(Exception):
    """The message is for the model."""


class OutOfOrderError(Exception):
    """A policy read the earlier calls in a step that may not rule by them, so its ruling doesn't count."""


@dataclass(frozen=True)
class Arguments:
    """A call's arguments as JSON data, and as the handler takes them."""

    json: dict[str, Any]
    values: dict[str, Any]


async def validate(job: Job, tool: Tool, text: str) -> Arguments:
    def load() -> Arguments:
        data = decode_arguments(text, tool.exact_schema)
        return Arguments(data, tool.validate(data))

    if len(text) < SHORT_ARGUMENTS and not tool.validation_may_block:
        return load()
    arguments: Arguments = await job.call(load, f"The validator of {tool.name}")
    return arguments


async def authorise(
    job: Job, step: CallStep | Verify, tool: Tool, ctx: ToolContext, arguments: Arguments
) -> Arguments | NeedsPerson:
    """The arguments to run with, or what to ask a person. A policy or a check that raises denies the call."""
    if tool is job.resources.read_artifact:  # It only shows more of what a permitted call returned.
        return arguments
    if tool is find_tools:  # It only shows what the model would have been sent anyway, were no tool deferred.
        return arguments
    try:
        if step.ruling:
            return await _as_ruled(job, step, tool, arguments, step.ruling)
        on_effect = step.on_effect if isinstance(step, CallStep) and not tool.read_only else "allow"
        if on_effect == "deny":  # The loop has let it by because the tool was read-only when the run began.
            raise DeniedError("This run has read untrusted content, so it may no longer change anything.")
        arguments, reasons = await _put_to_policies(job, step, tool, arguments)
        if step.approved:
            return await _as_approved(job, step, tool, arguments)
        if reasons or on_effect == "ask" or await _needs_approval(job, step, tool, ctx, arguments):
            return _request(await _pin(job, tool, arguments), " ".join(reasons).strip())
    except (DeniedError, OutOfOrderError):
        raise
    except Exception as error:
        raise DeniedError(f"The call was denied, because the check on it failed. {describe(error)}") from error
    return arguments


async def _as_ruled(
    job: Job, step: CallStep | Verify, tool: Tool, arguments: Arguments, ruling: Ruled
) -> Arguments | NeedsPerson:
    """An earlier step has let the call through. This worker's validators must still give what was approved."""
    if ruling.rewritten is not None:
        arguments = await validate(job, tool, dumps(ruling.rewritten))
    return await _as_approved(job, step, tool, arguments) if step.approved else arguments


async def _put_to_policies(
    job: Job, step: CallStep | Verify, tool: Tool, arguments: Arguments
) -> tuple[Arguments, list[str]]:
    """The arguments as the policies leave them, and the reason of each one that wants a person asked."""
    reasons: list[str] = []
    if not (policies := _policies(job, step)):
        return arguments, reasons
    earlier = await earlier_calls(job, step, tool)
    untrusted = job.resources.registry.current_names(step.run.key, step.untrusted)
    for key, policy in policies:
        call = ToolCall(tool.name, arguments.values, step.run.agent, step.run.id, earlier, untrusted)
        try:
            ruling = await job.call(job.resources.deps.bind(key, policy, call, step.run.context), "The policy")
        except Exception:
            _check_order(step, earlier)  # It may have failed only for lack of a call that it has yet to see.
            raise
        _check_order(step, earlier)
        match ruling:
            case Allow():
                pass
            case Deny():
                raise DeniedError(f"The policy denies this call. {ruling.reason}".strip())
            case Ask():
                reasons.append(ruling.reason)
            case Rewrite():
                # The arguments that a person approved had already been rewritten, and must run as they were
                # shown. Only those that the person edited are new to the policy.
                if not step.approved or (step.edited and not _seal(step)):
                    arguments = await _rewrite(job, tool, ruling, arguments)
            case _:
                raise TypeError(f"a policy returns Allow, Deny, Ask or Rewrite, not {ruling!r:.80}")
    return arguments, reasons


def _check_order(step: CallStep | Verify, earlier: EarlierCalls) -> None:
    if earlier.was_read and isinstance(step, CallStep) and step.is_out_of_order:
        raise OutOfOrderError


def _policies(job: Job, step: CallStep | Verify) -> list[tuple[str, Policy]]:
    """The agent's own policy first and the root's last, so that no sub-agent rewrites what was allowed above it."""
    agents = {key: job.resources.registry.get(key) for key in (step.run.key, *reversed(step.run.ancestors))}
    if None in agents.values():
        raise LookupError("the worker lacks an agent above this one")
    return [(key, agent.policy) for key, agent in agents.items() if agent and agent.policy]


async def _rewrite(job: Job, tool: Tool, ruling: Rewrite, before: Arguments) -> Arguments:
    # A value that the policy only passes on goes as the model wrote it, so that it is validated once.
    values = dict(ruling.arguments)
    kept = [name for name, value in values.items() if name in before.values and before.values[name] is value]
    changed = {name: value for name, value in values.items() if name not in kept}
    rewritten = await job.call(partial(tool.rewritten, changed, kept, before.json), f"The validator of {tool.name}")
    after = await validate(job, tool, dumps(rewritten))
    if size(after.json) > max(TEXT_LIMIT, size(before.json)):
        raise ValueError(f"rewritten arguments may take {TEXT_LIMIT:,} bytes")
    return after


async def _needs_approval(
    job: Job, step: CallStep | Verify, tool: Tool, ctx: ToolContext, arguments: Arguments
) -> bool:
    """The stricter of this worker's rule and the one that the run began with."""
    gate = step.gate if isinstance(step, CallStep) else None
    if gate == "always" or not callable(tool.approval):
        return bool(gate or tool.approval)
    return bool(await job.call(bind_by_name(tool.approval, ctx, arguments.values), f"Approval of {tool.name}"))


async def _as_approved(job: Job, step: CallStep | Verify, tool: Tool, arguments: Arguments) -> Arguments | NeedsPerson:
    """Ask again if validation makes other values of the arguments than the person had in mind."""
    if isinstance(step, Verify) or not (step.seal or step.edited):
        return arguments
    pinned = await _pin(job, tool, arguments)
    if step.seal and digest(pinned.shown) != step.seal:
        return _request(
            pinned, "These aren't the values that were approved: the tool's defaults or checks have changed."
        )
    if not step.seal and await _changes_again(job, tool, pinned):
        return _request(
            pinned, "The tool's validators changed the edited arguments. These are the values that will run."
        )
    return arguments


async def _changes_again(job: Job, tool: Tool, pinned: Pinned) -> bool:
    """Whether validating the shown values changes them again, as a validator that turns dollars into cents would."""
    # If the shown values aren't valid input, the person can't have mistaken the one form for the other.
    with suppress(InvalidArgumentsError):
        return bool((await job.call(partial(tool.pin, pinned.shown), "The validator")).shown != pinned.shown)
    return False


async def _pin(job: Job, tool: Tool, arguments: Arguments) -> Pinned:
    pinned: Pinned = await job.call(partial(tool.pin, arguments.json), f"The validator of {tool.name}")
    return pinned


def _request(pinned: Pinned, reason: str) -> NeedsPerson:
    need = NeedsPerson.of("approval", pinned.shown, pinned.stored, clip(reason, REASON_LIMIT))
    if size(need) > PAYLOAD_LIMIT:
        raise ValueError(f"the arguments that a person is shown may take {PAYLOAD_LIMIT:,} bytes")
    return need


def _seal(step: CallStep | Verify) -> str:
    return step.seal if isinstance(step, CallStep) else ""
