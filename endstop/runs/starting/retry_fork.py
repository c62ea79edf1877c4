"""What comes from an earlier run or turn: its retry, its forks and its undo. A client builds their requests here.

`inheritance.py` has the other half: the transcript that a retry or a fork then goes on from.
"""

import dataclasses
import uuid
from collections.abc import Mapping
from contextlib import aclosing, suppress
from typing import Any

from pydantic import ValidationError

from endstop.agent import variants
from endstop.agent.config import AgentConfig
from endstop.agent.registry import Registry
from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.loop.versions import latest
from endstop.models.routing import check_model
from endstop.records import ids
from endstop.records.budget import Budget
from endstop.records.data import clean, faults
from endstop.records.events import RunStarted
from endstop.records.inheriting import as_attempt, undo_request
from endstop.records.labels import check_labels
from endstop.records.signals import ChatMessage, RetryTurn
from endstop.records.spec import Changes, Rehearsal, Resumption, RunInput, SecondTry, Settings
from endstop.runs.reading import undos
from endstop.runs.reading.past import Outline, Past
from endstop.runs.starting import inheritance, second_try
from endstop.runs.starting.new_run import NewRun
from endstop.workflows.marks import Moment

# These settings of a run's first agent hold also after a handoff.
OF_THE_WHOLE_RUN = {"budget", "on_error", "after_untrusted"}


def check_run_or_turn(outline: Outline, verb: str) -> None:
    id = outline.run.id
    if outline.is_conversation and not outline.turn:
        last = f" Its last message is {outline.last_message!r}." if outline.last_message else ""
        raise ControlError(f"{id!r} is a conversation. Name the message whose turn is to be {verb}.{last}")
    if outline.request.undo:
        raise ControlError(f"{id!r} is the undo of run {outline.request.undo.run_id!r}, and can't be {verb}.")


def check_ended(outline: Outline, verb: str) -> None:
    check_run_or_turn(outline, verb)
    if not outline.result:
        raise ControlError(
            f"{outline.name} hasn't ended, so it can't be {verb} yet. Cancel it, or wait for its result."
        )


def check_top_level(outline: Outline, verb: str) -> None:
    check_run_or_turn(outline, verb)
    if parent := outline.request.parent:
        raise ControlError(
            f"{outline.run.id!r} is a sub-agent's run. Only the run above it, {parent.run_id!r}, can be {verb}."
        )
    if not outline.request.agent:
        raise ControlError(f"{outline.name} had a malformed input. Start a new run.")


async def find_retry(past: Past, outline: Outline) -> str | None:
    """Return the id of the retry's run or message, if there is one. An unrelated run may have been given that id."""
    if outline.turn and outline.turn.is_retried:
        return outline.turn.retry_id
    try:
        request = (await past.outline(retry_id := ids.retry_id(outline.run.id))).request
    except RunNotFoundError:
        return None
    is_of_another_turn = outline.turn and request.resumes and request.resumes.after != outline.after
    return retry_id if request.kind == "retry" and not is_of_another_turn else None


async def _retries(past: Past, outline: Outline) -> list[str]:
    """Return the ids of its retry, of that one's retry, and so on."""
    found: list[str] = []
    with suppress(ControlError, RunNotFoundError):  # The last is still queued, or is no longer kept.
        while (id := await find_retry(past, outline)) and id not in found:
            found.append(id)
            if outline.turn and outline.turn.is_retried:
                outline = await past.outline(outline.run.id, await past.turn_of(outline.run.id, id))
            else:
                outline = await past.outline(id)
    return found


async def retry(past: Past, outline: Outline, budget: Budget | None, model: str | None) -> NewRun:
    """Return the retry of a run, or of a turn whose conversation is over."""
    _check_failed(outline)
    resumption = _resumption(outline, path=outline.path)
    if outline.turn and not outline.turn.is_last:  # It would repeat whatever those turns have done in its place.
        raise ControlError(
            f"{outline.name} can't be retried, since its conversation had later turns and has been closed. Fork it."
        )
    if outline.turn and not inheritance.is_in_transcript(outline):
        resumption = resumption.model_copy(update={"is_from_start": True})
    elif not outline.has_task:  # It never got as far as its task, and so begins as it did.
        resumption = outline.request.resumes or resumption.model_copy(update={"is_from_start": True})
    changes = _changes(outline, budget=budget, model=model)
    request = _request(outline, changes, resumes=resumption, second_try=await _second_try(past, outline, changes))
    return NewRun(ids.retry_id(outline.run.id), request)


async def retry_in_conversation(past: Past, outline: Outline, budget: Budget | None, model: str | None) -> RetryTurn:
    """Return the message that has an open conversation retry this turn."""
    assert outline.turn
    _check_failed(outline)
    _check_not_behind(outline, "retried")
    changes = _changes(outline, budget=budget, model=model)
    attempts = await undos.attempts(past.journal, outline.target)
    if attempts and not (attempts[-1].has_ended or attempts[-1].is_stranger):
        raise ControlError(f"{outline.name} is being undone. Retry it once that is over.")
    sent = {name: value for name, value in outline.turn.request if name in ChatMessage.model_fields}
    gathered = await inheritance.gathered(past, _resumption(outline, path=outline.path))
    failed = (await inheritance.failed_turn(past, outline)).model_copy(update={"gathered": gathered})
    sent["traceparent"] = None
    second = await _second_try(past, outline, changes)
    return RetryTurn(**sent, id=outline.turn.retry_id, failed=failed, changes=changes, second_try=second)


async def _second_try(past: Past, outline: Outline, changes: Changes) -> SecondTry | None:
    was_cut_short = outline.result and outline.result.cut_short
    calls_made = await inheritance.calls_of_sub_agents(past, outline) if was_cut_short else ""
    return await second_try.of(past, outline, changes.budget, calls_made)


async def undo(past: Past, outline: Outline) -> RunInput:
    """Return the request of the first attempt to undo this run or turn."""
    check_ended(outline, "undone")
    _check_not_behind(outline, "undone")
    if retries := await _retries(past, outline):
        what = "both" if len(retries) == 1 else f"all {len(retries) + 1} tries"
        raise ControlError(f"{outline.name} was retried. Undo {retries[-1]!r}, which undoes {what}.")
    target = outline.target.model_copy(update={"tells_conversation": outline.turn is not None})
    request, task = outline.request, latest().words.undo_task
    return undo_request(request, target, agent=request.agent, task=task, context=outline.run.context)


def undo_attempt(first: RunInput, number: int, *, retry_failed: bool) -> NewRun:
    assert first.undo
    id = ids.undo_id(first.undo.run_id, first.undo.after, number)
    return NewRun(id, as_attempt(first, number, retry_failed=retry_failed))


async def fork(
    past: Past,
    outline: Outline,
    step: int,
    moment: Moment,
    agent: AgentConfig[Any] | None,
    live_tools: bool,
    id: str | None,
    **changed: Any,
) -> NewRun:
    id = ids.fork_id(outline.run.id, uuid.uuid4()) if id is None else ids.check_id(id)
    if not isinstance(agent, AgentConfig | None):
        raise ConfigError(f"A fork's agent is an AgentConfig, not {agent!r:.80}.")
    path = await _path_for(past, outline, moment.path, agent) if agent else moment.path
    fields: dict[str, Any] = {
        "resumes": _resumption(outline, path=path, step=step),
        "rehearses": None if live_tools else Rehearsal(run_id=outline.run.id, step=step, after=outline.after),
    }
    if outline.turn:
        fields["recalled"] = moment.recalled
    if agent is None:
        return NewRun(id, _request(outline, _changes(outline, **changed), **fields))
    if path[-1:] == (agent.name,):
        if changed.get("budget") is None and agent.budget != agent.derived.origin.budget:
            changed["budget"] = agent.derived.settings.budget
        changes = _changes(None, handed_to=variants.describe(agent), **changed)
        return NewRun(id, _request(outline, changes, **fields))
    fields |= {"agent": agent.name, "variant": variants.describe(agent)}
    return NewRun(id, _request(outline, _changes(None, **changed), **fields))


async def rehearsal(
    past: Past, outline: Outline, step: int, agent: AgentConfig[Any], id: str, labels: Mapping[str, str]
) -> NewRun:
    """Return an eval's fork, which shows what would have happened had `agent` been deployed.

    So it is given all that the original was, and a turn stays with the agent that had been handed its conversation.
    Its worker serves only `agent`, which therefore answers by itself if it can't make those handoffs.
    It is billed under the eval's own `labels`, since the original's tenant didn't ask for it.
    """
    moment = await past.moment(outline, step)
    team = {each.name for each in Registry([agent]).team(agent)}
    path = moment.path if agent.name == outline.request.agent and team.issuperset(moment.path) else ()
    if path and not outline.turn and await _is_changed_for_itself(past, outline, agent):
        path = ()
    both, fixed = outline.request.labels, outline.request.fixed_labels
    with suppress(ConfigError):  # The original may have no room for more.
        both = check_labels({**labels, **both})
    request = _request(
        outline,
        Changes(),
        agent=agent.name,
        variant=variants.describe(agent),
        resumes=_resumption(outline, path=path, step=step, takes_later_messages=True),
        rehearses=Rehearsal(run_id=outline.run.id, step=step, after=outline.after),
        recalled=moment.recalled,
        labels=both,
        # Whatever is made of it by hand is under the original's quotas, and not under the eval's.
        fixed_labels=outline.request.labels if fixed is None else fixed,
        billed_as=dict(labels),
        inherits_tools=True,  # The allowlist may name a tool that this agent no longer has.
    )
    return NewRun(id, request)


async def _path_for(past: Past, outline: Outline, path: tuple[str, ...], agent: AgentConfig[Any]) -> tuple[str, ...]:
    """The handoffs that a fork with this config keeps. A worker serves a config with other code as a first agent."""
    if agent.name in path:
        return () if agent.derived.changes else path[: path.index(agent.name) + 1]
    if not path or agent.name != outline.request.agent:
        return ()
    return () if await _is_changed_for_itself(past, outline, agent) else path


async def _is_changed_for_itself(past: Past, outline: Outline, agent: AgentConfig[Any]) -> bool:
    """Whether this is a copy of the run's first agent whose changes would do nothing while another has the run."""

    def own(settings: Settings, tools: tuple[str, ...]) -> tuple[dict[str, Any], set[str]]:
        others = {name for name in tools if not name.startswith("transfer_to_")}
        return settings.model_dump(exclude=OF_THE_WHOLE_RUN), others

    given, began_with = variants.describe(agent), outline.request.variant
    known = (variants.describe(agent.derived.origin), *([began_with] if began_with else []))
    if any(own(given.settings, given.tools) == own(each.settings, each.tools) for each in known):
        return False
    if began_with:
        return True
    # It was started by name, and its worker may serve this very copy.
    async with aclosing(past.events(outline.run.id)) as events:
        async for event in events:
            if isinstance(event, RunStarted) and event.agent == agent.name:
                has_same_words = given.has_instructions_function or event.instructions == given.settings.instructions
                return not (has_same_words and event.model == given.settings.model)
    return True


def with_changes(new: NewRun, **given: Any) -> NewRun:
    """Return the run with another `model`, other `instructions` or another `budget` than its agent has."""
    return dataclasses.replace(new, request=new.request.model_copy(update={"changes": _changes(None, **given)}))


def _check_failed(outline: Outline) -> None:
    check_ended(outline, "retried")
    check_top_level(outline, "retried")
    if outline.result and not (outline.result.error or outline.result.cut_short):
        advice = "Send another message" if outline.turn else "Follow it up with after="
        raise ControlError(f"{outline.name} succeeded. {advice}, or fork it.")


def _check_not_behind(outline: Outline, verb: str) -> None:
    if outline.turn and outline.turn.is_behind:
        raise ControlError(
            f"{outline.name} can be {verb} once the running turn has ended, since that began on an older Endstop."
        )


def _resumption(outline: Outline, **fields: Any) -> Resumption:
    message_id = outline.turn.message_id if outline.turn else ""
    earlier = outline.request.resumes
    fields["is_of_conversation"] = bool(outline.turn or (earlier and earlier.is_of_conversation))
    return Resumption(run_id=outline.run.id, after=outline.after, message_id=message_id, **fields)


def _changes(outline: Outline | None, **given: Any) -> Changes:
    if given.get("model") is not None:
        check_model(given["model"])
    if isinstance(given.get("instructions"), str):
        given["instructions"] = clean(given["instructions"])
    earlier = dict(outline.request.changes) if outline and outline.request.changes else {}
    try:
        return Changes(**earlier | {name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise ConfigError(f"That can't be changed so. {faults(error)}") from None


def _request(outline: Outline, changes: Changes, **fields: Any) -> RunInput:
    """One that begins from the start needs the whole input. Any other has that in its transcript."""
    is_from_start = fields["resumes"].is_from_start
    request = outline.turn.request if outline.turn and is_from_start else outline.request
    own = {"changes": changes, "traceparent": None, "after": request.after if is_from_start else None}
    # Whoever forks or retries an eval's rehearsal by hand does so at the tenant's cost, as with any other run.
    return request.model_copy(update=own | {"conversation": False, "close_after": None, "billed_as": None} | fields)
