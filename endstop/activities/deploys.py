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


async def lacks_code(job: Job, step: do.Payload) -> bool:
    registry = job.resources.registry
    match step:
        case do.Prepare():
            try:
                prepare.find(registry, do.home_key(step.run.key), step.request)
            except ConfigError:
                return True
            return not registry.get(step.run.key)
        case do.ReadInput(validates=True):
            return not ((agent := registry.get(do.home_key(step.run.key))) and agent.input_schema)
        case do.CallModel() | do.Summarise() if step.model not in job.resources.dispatched:
            return not registry.get(step.run.key) or split(step.model)[0] not in routes
        case do.ReadReply():
            return await _cannot_read(job, step)
        case do.CallStep() | do.Verify():
            has_policies = all(map(registry.get, (step.run.key, *step.run.ancestors)))
            if isinstance(step, do.CallStep) and step.has_policy:
                has_policies &= bool((agent := registry.get(step.run.key)) and agent.policy)
            return not has_policies or await _cannot_take_call(job, step)
        case do.ListUndo():
            return step.run.agent not in registry.all_names
        case do.UndoCall():
            with suppress(Exception):
                found = await tool.look_up(job, step.effect.key, step.effect.call.name, step.run)
                return not (found and found.undo)
        case do.CheckEdit():
            return (
                not registry.get(step.key) if step.terminal else await _lacks_tool(job, step.key, step.tool, step.run)
            )
        case do.Review():
            return not ((agent := registry.get(step.run.key)) and agent.accept)
        case do.Grade():
            return not ((agent := registry.get(step.run.key)) and agent.grader)
        case do.RunHooks():
            return not ((agent := registry.get(step.run.key)) and agent.hooks)
        case do.Remember():
            return not (agent := registry.get(step.run.key)) or (agent.memory is None and agent.feedback is None)
    return False


async def _lacks_tool(job: Job, key: str, name: str, run: do.RunRef | None) -> bool:
    with suppress(Exception):  # A toolset that can't be reached is the step's to report.
        return await tool.look_up(job, key, name, run) is None
    return False


async def _cannot_take_call(job: Job, step: do.CallStep | do.Verify) -> bool:
    """It lacks the tool, or would refuse the arguments by another schema than the model was sent."""
    try:
        found = await tool.look_up(job, step.run.key, step.call.name, step.run)
    except Exception:  # A toolset that can't be reached is the step's to report.
        return False
    if found and isinstance(step, do.CallStep) and digest(found.schema.parameters) != step.schema_digest:
        try:
            await validate(job, found, step.call.arguments)
        except Exception:
            return True
    return found is None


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
