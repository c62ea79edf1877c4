"""Whether this worker lacks code that a step needs. In a rolling deploy, another worker may have it."""

from contextlib import suppress

from endstop.activities import offering
from endstop.activities.job import Job
from endstop.activities.lifecycle import prepare
from endstop.activities.model_calls import revisions
from endstop.activities.tool_calls import tool
from endstop.activities.tool_calls.authorise import validate
from endstop.exceptions import ConfigError, EndstopError
from endstop.models.routing import routes, split
from endstop.records import steps as do
from endstop.records.data import digest
from endstop.records.outcomes import Failed
from endstop.records.transcript import Position

AGENT = "the agent's code"


async def lacking_code(job: Job, step: do.Payload) -> str | None:
    """Return what it lacks, in words for its log, or None if it has all that the step needs."""
    registry = job.resources.registry
    match step:
        case do.Prepare():
            try:
                prepare.find(registry, do.home_key(step.run.key), step.request)
            except ConfigError:
                return AGENT
            return _unless(registry.get(step.run.key), AGENT)
        case do.ReadInput(validates=True):
            agent = registry.get(do.home_key(step.run.key))
            return _unless(agent and agent.input_schema, "an `input_schema`" if agent else AGENT)
        case do.CallModel() | do.Summarise() if step.model not in job.resources.dispatched:
            if not registry.get(step.run.key):
                return AGENT
            return _unless(split(step.model)[0] in routes, f"a registration for the model {step.model!r}")
        case do.ReadReply():
            return "the protocol, terminal or schema that a reply needs" if await _cannot_read(job, step) else None
        case do.CallStep() | do.Verify():
            if not (agent := registry.get(step.run.key)):
                return AGENT
            if not all(map(registry.get, step.run.ancestors)):
                return "the code of an agent that the run came through"
            if isinstance(step, do.CallStep) and step.has_policy and not agent.policy:
                return "a `policy`"
            return await _lacking_for_call(job, step)
        case do.ListUndo():
            return _unless(step.run.agent in registry.all_names, AGENT)
        case do.UndoCall():
            with suppress(Exception):
                found = await tool.look_up(job, step.effect.key, step.effect.call.name, step.run)
                return _unless(found and found.undo, f"an `undo` for the tool {step.effect.call.name!r}")
        case do.CheckEdit():
            if step.terminal:
                return _unless(registry.get(step.key), AGENT)
            return f"the tool {step.tool!r}" if await _lacks_tool(job, step.key, step.tool, step.run) else None
        case do.Review():
            agent = registry.get(step.run.key)
            return _unless(agent and agent.accept, "an `accept` function" if agent else AGENT)
        case do.Grade():
            agent = registry.get(step.run.key)
            return _unless(agent and agent.grader, "a `grader`" if agent else AGENT)
        case do.RunHooks():
            agent = registry.get(step.run.key)
            return _unless(agent and agent.hooks, "a hook" if agent else AGENT)
        case do.Remember():
            if not (agent := registry.get(step.run.key)):
                return AGENT
            return "a store of memory or feedback" if agent.memory is None and agent.feedback is None else None
    return None


def _unless(found: object, lacking: str) -> str | None:
    return None if found else lacking


async def _lacks_tool(job: Job, key: str, name: str, run: do.RunRef | None) -> bool:
    with suppress(Exception):  # A toolset that can't be reached is the step's to report.
        return await tool.look_up(job, key, name, run) is None
    return False


async def _lacking_for_call(job: Job, step: do.CallStep | do.Verify) -> str | None:
    """It may lack the tool, or refuse the arguments by another schema than the model was sent."""
    try:
        found = await tool.look_up(job, step.run.key, step.call.name, step.run)
    except Exception:  # A toolset that can't be reached is the step's to report.
        return None
    if found and isinstance(step, do.CallStep) and digest(found.schema.parameters) != step.schema_digest:
        try:
            await validate(job, found, step.call.arguments)
        except Exception:
            return f"a version of the tool {step.call.name!r} whose schema accepts the model's arguments"
    return f"the tool {step.call.name!r}" if found is None else None


async def _cannot_read(job: Job, step: do.ReadReply) -> bool:
    if not (agent := job.resources.registry.get(step.run.key)):
        return True
    with suppress(EndstopError):
        spec, _ = await job.host.conversation(step.run, Position())
        if spec.settings.protocol == "custom" and not offering.protocol_of(agent, spec.settings):
            return True
        called = {call.name for call in step.replied.reply.turn.calls}
        if called & set(spec.terminal_names) - agent.derived.shapes.keys():
            return True
        sent = spec.revised(step.replied.revision)
        has_other_schemas = await revisions.current(job, step.run, sent) is not sent
        return has_other_schemas and isinstance(await revisions.read_reply(job, step), Failed)
    return False
