"""What this worker's code offers a model: a toolset's tools, a terminal's schema, and a protocol's text."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from endstop.activities.job import Job
from endstop.activities.usercode.running import describe
from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError
from endstop.models import deferring
from endstop.models.json_protocol import JsonProtocol
from endstop.models.protocol import TextProtocol
from endstop.records.data import clean
from endstop.records.models import ToolSchema
from endstop.records.spec import Settings, Spec, ToolSpec
from endstop.records.steps import RunRef
from endstop.tools.base import Tool, Toolset
from endstop.tools.context import ToolContext


def run_context(job: Job, key: str, run: RunRef | None) -> ToolContext:
    """For the user's code that serves a run rather than one call."""
    deps = job.resources.deps.of(key)
    return ToolContext(run_id=run.id, context=run.context, deps=deps) if run else ToolContext(deps=deps)


async def listing(job: Job, toolset: Toolset, ctx: ToolContext) -> tuple[Toolset, Sequence[Tool]]:
    """The toolset as this run sees it, and its tools."""
    name = f"Toolset {toolset.name}"
    seen: Toolset = await job.call(partial(toolset.for_run, ctx), name)
    tools = await job.call(seen.tools, name)
    job.resources.listed_toolsets.add(toolset.name)
    job.resources.faults.mend(fault_subject(toolset))
    return seen, tools


def fault_subject(toolset: Toolset) -> str:
    return f"the toolset {toolset.name!r}"


def terminal_schema(name: str, schema: dict[str, Any]) -> ToolSchema:
    purpose = schema.get("description", "Give your final answer.")
    return ToolSchema(name=name, description=f"{purpose}\nThis ends the task. Call it alone.", parameters=schema)


def protocol_of(agent: AgentConfig[Any] | None, settings: Settings) -> TextProtocol | None:
    if settings.protocol == "json":
        return JsonProtocol(allow_text=settings.allow_text, strict=settings.strict)
    custom = agent and settings.protocol == "custom" and agent.protocol
    return custom if custom and not isinstance(custom, str) else None


async def protocol_text(
    job: Job,
    agent: AgentConfig[Any],
    settings: Settings,
    all_tools: Sequence[ToolSpec],
    ends: Sequence[ToolSchema],
) -> list[str]:
    if not (protocol := protocol_of(agent, settings)):
        return []
    tools = deferring.for_protocol(Spec(key="", settings=settings, tools=tuple(all_tools)))
    try:
        if settings.protocol == "json":  # It is our own code, and a workflow that describes an agent can't wait.
            return [clean(protocol.render(tools, ends))]
        return [clean(await job.call(partial(protocol.render, tools, ends), "The protocol"))]
    except Exception as error:
        raise ConfigError(f"The protocol of {agent.name!r} failed to render. {describe(error)}") from error
