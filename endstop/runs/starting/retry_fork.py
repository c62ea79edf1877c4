"""The runs that come from an earlier run: its retry, its forks and its undo.

A client builds their requests here. A retry's or a fork's worker then reads, also here, the transcript that the run
goes on from.
"""

import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from endstop.agent import variants
from endstop.agent.config import AgentConfig
from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.loop.state import State
from endstop.loop.versions import latest
from endstop.models.routing import check_model
from endstop.records import ids
from endstop.records.budget import Budget, count
from endstop.records.data import clean, clip, faults
from endstop.records.effects import Effect
from endstop.records.inheriting import as_attempt, undo_request
from endstop.records.limits import RESULT_LIMIT
from endstop.records.messages import Message, Turn, UserMessage
from endstop.records.spec import Changes, Rehearsal, Resumption, RunInput, UndoTarget
from endstop.runs.reading import first_release
from endstop.runs.reading.reader import Execution, Reader
from endstop.runs.starting.new_run import NewRun
from endstop.workflows.view import Moment

UNDONE = "These earlier calls have since been undone, so their effects no longer stand:"
STANDING = "Sub-agents made these calls earlier. Don't have them made again:"


def check_not_conversation_or_undo(state: State, verb: str) -> None:
    if state.request.conversation or state.chat.answered or state.chat.in_turn:
        raise ControlError(f"{state.run.id!r} is a conversation, which can't be {verb}. Send it a message.")
    if state.request.undo:
        raise ControlError(f"{state.run.id!r} is the undo of run {state.request.undo.run_id!r}, and can't be {verb}.")


async def state_of(reader: Reader, at: Execution) -> State:
    """Return the run's state, including the config that it was started with."""
    return await first_release.state_with_variant(reader, at, await reader.replay(at))


async def find_retry(reader: Reader, run_id: str) -> str | None:
    """Return the id of the run's retry, if it has one. Anyone may have given that id to an unrelated run."""
    try:
        request = (await reader.replay(await reader.describe(retry_id := ids.retry_id(run_id)))).state.request
    except RunNotFoundError:
        return None
    return retry_id if request.kind == "retry" else None


def retry(state: State, budget: Budget | None, model: str | None) -> NewRun:
    check_top_level_run(state, "retried")
    if not (state.ending and state.ending.error):
        raise ControlError(f"Run {state.run.id!r} succeeded. Follow it up with after=, or fork it.")
    resumption = Resumption(run_id=state.run.id, path=state.team.path)
    if state.stage != "ready" and not state.has_task:  # It never got as far as its task, and so begins as it did.
        resumption = state.request.resumes or resumption.model_copy(update={"is_from_start": True})
    request = _request(state, _changes(state, budget=budget, model=model), resumes=resumption)
    return NewRun(ids.retry_id(state.run.id), request)


def undo(state: State) -> RunInput:
    """Return the request of the first attempt to undo this run."""
    run, task = state.run, latest().words.undo_task
    target = UndoTarget(run_id=run.id)
    return undo_request(state.request, target, agent=state.request.agent, task=task, context=run.context)


def undo_attempt(first: RunInput, number: int, *, retry_failed: bool) -> NewRun:
    assert first.undo
    id = ids.undo_id(first.undo.run_id, first.undo.after, number)
    return NewRun(id, as_attempt(first, number, retry_failed=retry_failed))


def fork(
    state: State,
    step: int,
    moment: Moment,
    agent: AgentConfig[Any] | None,
    live_tools: bool,
    id: str | None,
    **changed: Any,
) -> NewRun:
    check_top_level_run(state, "forked")
    id = ids.fork_id(state.run.id, uuid.uuid4()) if id is None else ids.check_id(id)
    if not isinstance(agent, AgentConfig | None):
        raise ConfigError(f"A fork's agent is an AgentConfig, not {agent!r:.80}.")
    path = moment.path if agent is None or agent.name == state.request.agent else ()
    fields: dict[str, Any] = {
        "resumes": Resumption(run_id=state.run.id, path=path, step=step),
        "rehearses": None if live_tools else Rehearsal(run_id=state.run.id, step=step),
    }
    if agent is None:
        return NewRun(id, _request(state, _changes(state, **changed), **fields))
    fields |= {"agent": agent.name, "variant": variants.describe(agent)}
    return NewRun(id, _request(state, _changes(None, **changed), **fields))


async def moment_before(reader: Reader, at: Execution, step: int) -> Moment:
    """The run as it stood when it began this model call, in whichever execution that was."""
    count(step, "A fork's step")
    view = await reader.replay(at)
    if step > (made := max([view.state.spent.llm_calls, *view.moments])):
        raise ConfigError(f"Run {at.run_id!r} has made {made} model calls, so it has no step {step}.")
    for earlier in reversed(view.generations):
        if step not in view.moments:
            try:
                view = await reader.replay(await reader.describe(at.run_id, earlier.execution))
            except RunNotFoundError:
                raise RunNotFoundError(f"Temporal no longer keeps step {step} of run {at.run_id!r}.") from None
    return view.moment(step)


def transcript_for_retry(state: State) -> list[Message]:
    """Return the messages that a retry begins with.

    A reply at the very end is left out, since a model can't be asked to go on from its own last words.
    """
    messages = list(state.transcript.messages)
    while messages and isinstance(messages[-1], Turn):
        messages.pop()
    return [*messages, *state.people.inbox_messages]


def notes_on_effects(effects: Sequence[Effect], run_id: str, *, with_sub_agents: bool) -> list[Message]:
    """Return messages on what the inherited transcript doesn't show: calls since undone, and sub-agents' calls."""

    def listed(heading: str, chosen: list[Effect]) -> list[Message]:
        lines = [f"- {each.tool} {clip(to_json(each.arguments).decode(), 300)}: {each.state}" for each in chosen]
        return [UserMessage(origin="runner", text=clip("\n".join([heading, *lines]), RESULT_LIMIT))] if lines else []

    prefix = ids.prefix_below(run_id)
    below = [each for each in effects if each.run_id.startswith(prefix) and each.tool and each.state != "undone"]
    undone = [each for each in effects if each.state == "undone"]
    return listed(UNDONE, undone) + listed(STANDING, below if with_sub_agents else [])


def with_changes(new: NewRun, **given: Any) -> NewRun:
    """Return the run with another `model`, other `instructions` or another `budget` than its agent has."""
    return dataclasses.replace(new, request=new.request.model_copy(update={"changes": _changes(None, **given)}))


def check_top_level_run(state: State, verb: str) -> None:
    check_not_conversation_or_undo(state, verb)
    if parent := state.request.parent:
        raise ControlError(
            f"{state.run.id!r} is a sub-agent's run. Only the run above it, {parent.run_id!r}, can be {verb}."
        )
    if not state.request.agent:
        raise ControlError(f"Run {state.run.id!r} had a malformed input. Start a new run.")


def _changes(state: State | None, **given: Any) -> Changes:
    if given.get("model") is not None:
        check_model(given["model"])
    if isinstance(given.get("instructions"), str):
        given["instructions"] = clean(given["instructions"])
    earlier = dict(state.request.changes) if state and state.request.changes else {}
    try:
        return Changes(**earlier | {name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise ConfigError(f"That can't be changed so. {faults(error)}") from None


def _request(state: State, changes: Changes, **fields: Any) -> RunInput:
    request = state.request
    own = {"changes": changes, "traceparent": None, "after": request.after if fields["resumes"].is_from_start else None}
    return request.model_copy(update=own | fields)
