"""Whether a valid call may run: the policies rule on it, then the tool's own `approval`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_core import to_json

from endstop.activities.job import Job
from endstop.activities.usercode import describe
from endstop.agent.authority import Allow, Ask, Deny, Policy, Rewrite, ToolCall
from endstop.records.data import clip, size
from endstop.records.limits import REASON_LIMIT, TEXT_LIMIT
from endstop.records.outcomes import NeedsPerson
from endstop.records.steps import CallTool, Verify
from endstop.tools.arguments import decode_arguments
from endstop.tools.base import Tool
from endstop.tools.context import ToolContext
from endstop.tools.function import bind_by_name

SHORT = 10_000


class DeniedError(Exception):
    """The message is for the model."""


@dataclass(frozen=True)
class Arguments:
    """A call's arguments as JSON data, and as the handler takes them."""

    json: dict[str, Any]
    values: dict[str, Any]


async def validate(job: Job, tool: Tool, text: str) -> Arguments:
    def load() -> Arguments:
        data = decode_arguments(text, tool.schema.parameters)
        return Arguments(data, tool.validate(data))

    if len(text) < SHORT and not tool.validation_may_block:
        return load()
    arguments: Arguments = await job.call(load, f"The validator of {tool.name}")
    return arguments


async def authorise(
    job: Job, step: CallTool | Verify, tool: Tool, ctx: ToolContext, arguments: Arguments
) -> Arguments | NeedsPerson:
    """The arguments to run with, or what to ask a person. Whatever can't decide denies."""
    if tool is job.resources.read_artifact:  # It only shows more of what a permitted call returned.
        return arguments
    reasons: list[str] = []
    try:
        for policy in _policies(job, step):
            call = ToolCall(tool=tool.name, arguments=arguments.values, agent=step.run.agent, run_id=step.run.id)
            match ruling := await job.call(partial(policy, call, step.run.context), "The policy"):
                case Allow():
                    pass
                case Deny():
                    raise DeniedError(f"The policy denies this call. {ruling.reason}".strip())
                case Ask():
                    reasons.append(ruling.reason)
                case Rewrite():
                    # What was approved as it stood had been rewritten already, and must run as it was shown.
                    if step.edited or not step.approved:
                        arguments = await _rewrite(job, tool, ruling, arguments)
                case _:
                    raise TypeError(f"a policy returns Allow, Deny, Ask or Rewrite, not {ruling!r:.80}")
        if not step.approved and (reasons or await _needs_approval(job, tool, ctx, arguments)):
            reason = clip(" ".join(reasons).strip(), REASON_LIMIT)
            return NeedsPerson(kind="approval", arguments=arguments.json, reason=reason)
    except DeniedError:
        raise
    except Exception as error:
        raise DeniedError(f"The call was denied, because the check on it failed. {describe(error)}") from error
    return arguments


def _policies(job: Job, step: CallTool | Verify) -> list[Policy]:
    """The agent's own first and the root's last, so that no sub-agent rewrites what was allowed above it."""
    agents = [job.resources.registry.get(key) for key in (step.run.key, *reversed(step.run.ancestors))]
    if None in agents:
        raise LookupError("the worker lacks an agent above this one")
    return [agent.policy for agent in agents if agent and agent.policy]


async def _rewrite(job: Job, tool: Tool, ruling: Rewrite, before: Arguments) -> Arguments:
    after = await validate(job, tool, to_json(dict(ruling.arguments), by_alias=True).decode())
    if size(after.json) > max(TEXT_LIMIT, size(before.json)):
        raise ValueError(f"rewritten arguments may take {TEXT_LIMIT:,} bytes")
    return after


async def _needs_approval(job: Job, tool: Tool, ctx: ToolContext, arguments: Arguments) -> bool:
    if not callable(tool.approval):
        return bool(tool.approval)
    return bool(await job.call(bind_by_name(tool.approval, ctx, arguments.values), f"Approval of {tool.name}"))
