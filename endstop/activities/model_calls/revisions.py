"""Keeping the schemas that a model is sent the same as those that validate what it writes.

A run records its schemas when it begins, but the deployed code validates. So the worker that makes a model call first
compares the two. If they differ it sends its own, and gives them to the run with the reply, as a `Revision`. History
thus has a changed schema once, and a deploy that changes none costs neither the prompt cache nor signed thinking.

A model worker has no agent's code, and sends what the run has. There the comparison is made when the reply is read.
"""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from endstop.activities import offering
from endstop.activities.job import Job
from endstop.activities.model_calls import replies
from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError
from endstop.records.data import digest
from endstop.records.models import ToolSchema
from endstop.records.outcomes import Failed, Replied, Valid
from endstop.records.spec import FIND_TOOLS, Revision, Spec, ToolSpec
from endstop.records.steps import ReadReply, RunRef
from endstop.records.transcript import Position, mark_stale
from endstop.tools.base import Tool

log = logging.getLogger("endstop")

# A toolset that is slow to list holds a model call up for no more seconds than this.
LISTING_TIMEOUT = 5
OUTDATED = "A deploy changed a schema that this reply was written for, so the model is asked again."


async def current(job: Job, run: RunRef, spec: Spec) -> Spec:
    """`spec` with this worker's schemas and names for its tools and terminals. If none differs, it is `spec` itself."""
    if not (agent := job.resources.registry.get(run.key)):
        return spec
    tools = dict(_changed_tools(spec, await _deployed_tools(job, run, agent, spec)))
    terminals = {
        each.name: offering.terminal_schema(each.name, shape.schema)
        for each in spec.terminals
        if (shape := agent.derived.shapes.get(each.name)) and _differs(each, shape.schema)
    }
    if not (tools or terminals):
        return spec
    try:
        return await _with_protocol(job, agent, spec, spec.revised(Revision(tools=tools, terminals=terminals)))
    except ConfigError as error:
        log.warning("Run %s keeps the schemas of an earlier deploy. %s", run.id, error)
        return spec


async def read_reply(job: Job, step: ReadReply) -> Replied | Failed:
    """Read a reply that another worker asked for. The model isn't blamed for a schema that it was never sent."""
    recorded, _ = await job.host.conversation(step.run, Position())
    sent = recorded.revised(step.replied.revision)
    read = await replies.read(job, step.run, sent, step.replied)
    if not (newer := Revision.between(sent, deployed := await current(job, step.run, sent))):
        return read
    revision, reply = Revision.between(recorded, deployed), read.reply
    changed = {*newer.terminals}
    changed |= {was.name for was in sent.tools if _differs(was, newer.tools.get(was.name, was).parameters)}
    if not isinstance(read.verdict, Valid) and any(sent.name_of(call.name) in changed for call in reply.turn.calls):
        ran = reply.turn.provider_calls
        return Failed(kind="transient", message=OUTDATED, usage=reply.usage, revision=revision, provider_calls=ran)
    [turn] = mark_stale([reply.turn])
    reply = reply.model_copy(update={"turn": turn})
    return replies.bounded(read.model_copy(update={"reply": reply, "revision": revision}))


async def _deployed_tools(job: Job, run: RunRef, agent: AgentConfig[Any], spec: Spec) -> Sequence[Tool]:
    tools = [each for each in agent.derived.tools if isinstance(each, Tool)]
    toolsets = [each for each in agent.derived.tools if not isinstance(each, Tool)]
    known = {job.resources.read_artifact.name, FIND_TOOLS, *(name for tool in tools for name in tool.names)}
    if any(tool.name not in known for tool in spec.tools):
        for toolset in toolsets:
            with suppress(Exception):  # A toolset that can't be reached is for a call to it to report.
                async with asyncio.timeout(LISTING_TIMEOUT):
                    tools += (await offering.listing(job, toolset, offering.run_context(job, run.key, run)))[1]
    return tools


def _changed_tools(spec: Spec, deployed: Sequence[Tool]) -> Iterator[tuple[str, ToolSpec]]:
    """A tool keeps the options that the run began with, such as its approval, and takes today's name and schema."""
    by_name = {name: tool for tool in deployed for name in tool.names}
    taken = {*(tool.name for tool in spec.tools), *spec.terminal_names, *spec.withheld}
    for was in spec.tools:
        # If a rename has been rolled back, one of the run's aliases is the tool's name again.
        names = (was.name, *was.aliases)
        if not (tool := next((by_name[name] for name in names if name in by_name), None)):
            continue
        # Where two tools have become one, the run can't have both under one name.
        name = was.name if tool.name in taken else tool.name
        taken.add(name)
        if name != was.name or _differs(was, tool.schema.parameters):
            aliases = tuple(each for each in dict.fromkeys((*names, *tool.aliases)) if each != name)
            yield was.name, was.model_copy(update=dict(tool.schema) | {"name": name, "aliases": aliases})


def _differs(recorded: ToolSchema, parameters: dict[str, Any]) -> bool:
    """The recorded one has been through JSON, which turns a tuple into a list."""
    return recorded.parameters != parameters and digest(recorded.parameters) != digest(parameters)


async def _with_protocol(job: Job, agent: AgentConfig[Any], old: Spec, new: Spec) -> Spec:
    """A text protocol has the schemas at the end of the system text. What was recalled before them stays."""
    if not (text := "".join(await offering.protocol_text(job, agent, new.settings, new.tools, new.terminals))):
        return new
    if old.protocol_length:
        before = old.appendix[: -old.protocol_length]
    else:  # The run began on a release that didn't record the length.
        rendered = await offering.protocol_text(job, agent, old.settings, old.tools, old.terminals)
        before = old.appendix.removesuffix("".join(rendered))
    appendix = "\n\n".join(filter(None, [before.removesuffix("\n\n"), text]))
    return new.revised(Revision(appendix=appendix, protocol_length=len(text)))
