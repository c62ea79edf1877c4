"""What a follow-up, a retry or a fork begins with: the earlier transcript and trail, and notes on what those lack."""

import math
from collections.abc import Sequence
from contextlib import suppress

from pydantic_core import to_json

from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records import events as on
from endstop.records import ids, inheriting
from endstop.records.data import clip
from endstop.records.effects import Effect, quote
from endstop.records.findings import Gathered, pages, unplaced
from endstop.records.limits import RESULT_LIMIT
from endstop.records.messages import LaterMessage, Message, Turn, UserMessage, without_last_replies
from endstop.records.signals import FailedTurn
from endstop.records.spec import Resumption
from endstop.records.trail import Trail
from endstop.records.transcript import after_last_turn
from endstop.runs.reading import effects
from endstop.runs.reading.past import Outline, Past, steering_in
from endstop.runs.starting import second_try

UNDONE = "These earlier calls have since been undone, so their effects no longer stand:"
STANDING = "Sub-agents made these calls earlier. Don't have them made again:"
MADE_BEFORE = "An earlier try at answering this message made these calls. Don't make them again:"
MADE_BY_OTHERS = "Sub-agents made these calls in an earlier try. Don't make them again:"
# So many characters tell one answer from another. A long one may be cut anywhere after them.
START_OF_ANSWER = 100


async def of_run(past: Past, run_id: str, resumes: Resumption | None) -> tuple[Sequence[Message], Trail]:
    """Without `resumes`, it is for a follow-up. Raises a `ConfigError` if the run must be over and isn't."""
    outline = await past.outline(run_id, resumes.after if resumes else 0)
    if resumes and resumes.step:
        moment = await past.moment(outline, resumes.step)
        return moment.messages, moment.trail
    if not outline.is_over:
        raise still_open(run_id)
    if not (outline.has_task or outline.is_conversation):  # It ended before it inherited.
        if earlier := inheriting.source(outline.request):
            return await of_run(past, earlier.run_id, earlier)
        if after := outline.request.after:
            return await of_run(past, after, None)
    end = await past.end(run_id)
    # Each turn of a conversation has undos of its own, so only the journal says whether there are any.
    may_be_undone = await past.await_undos(outline.target) or (outline.is_conversation and end.trail.calls != ())
    # A retry takes up a sub-agent that was cut short, or that a quota ended, by following it up.
    is_retried = bool(resumes or (outline.request.parent and second_try.is_unfinished(outline)))
    made = await effects.effects(past.journal, run_id) if may_be_undone or is_retried else []
    notes, messages = [_listed(UNDONE, [each for each in made if each.state == "undone"])], list(end.messages)
    if outline.turn:
        failed = await failed_turn(past, outline)
        notes += [failed.calls_of_sub_agents if failed.is_in_transcript else failed.all_calls, failed.more_calls]
        if failed.is_in_transcript:
            messages = messages if failed.was_answered else without_last_replies(messages)
        elif messages[-1:] == [UserMessage(text=outline.turn.request.input, files=outline.turn.request.files)]:
            messages.pop()  # The retry adds it again, once it has been checked.
        messages += [each for each in failed.steering if each not in messages]
    elif is_retried:
        messages = [*(messages if _was_answered(outline) else without_last_replies(messages)), *outline.steering]
        notes += [_listed(STANDING, _of_sub_agents(made, run_id)), await second_try.note(past, outline)]
    news = [UserMessage(origin="runner", text=note) for note in notes if note]
    untrusted = await _untrusted_below(past, end.trail) if news else end.trail.untrusted
    return [*messages, *news], end.trail.model_copy(update={"untrusted": untrusted})


async def later_messages(past: Past, fork: Resumption) -> list[LaterMessage]:
    """Return what joined the turn that a fork is of, but too late for the model call at which the fork begins."""
    assert fork.step
    events = [event async for event in past.events(fork.run_id, fork.after)]
    if not (steered := [each for each in steering_in(events) if each.step >= fork.step]):
        return []
    # A call that failed is made again under its number, and its last try has what came meanwhile.
    seen = (await past.moment(await past.outline(fork.run_id, fork.after), fork.step)).messages
    answers = {
        event.cursor - 1: event.text[:START_OF_ANSWER]
        for event in events
        # A sub-agent's question gets its answer out of this run's sight.
        if isinstance(event, on.Decided) and event.decision == "answered" and not _is_of_sub_agent(event.id)
    }
    later = []
    for each in steered:
        message = UserMessage(origin="steering", text=each.text, files=each.files)
        if message not in seen[after_last_turn(seen) :] or each.step > fork.step:
            answer = answers.get(each.cursor, "") if each.message_id else ""
            calls = each.step - fork.step + 1
            later.append(LaterMessage(message=message, message_id=each.message_id, calls=calls, answer=answer))
    return later


async def gathered(past: Past, resumes: Resumption | None) -> Gathered:
    """Return the sources of the replies that a retry or a fork goes on from, unless its transcript has them all."""
    turns: list[Turn] = []
    was_compacted, next_began = False, None
    with suppress(RunNotFoundError):  # An earlier try may have gone since.
        while resumes and not resumes.is_from_start:
            last_step = resumes.step or math.inf
            events = [event async for event in past.events(resumes.run_id, resumes.after) if event.step <= last_step]
            if not events or (next_began and events[0].time >= next_began):  # Its id may be a later run's by now.
                break
            next_began = events[0].time
            turns[:0] = [each.turn for each in events if isinstance(each, on.ModelReplied) and each.step < last_step]
            was_compacted |= any(isinstance(each, on.Compacted) for each in events)
            resumes = (await past.outline(resumes.run_id, resumes.after)).request.resumes
    if not was_compacted:
        return Gathered()
    cited = unplaced(each for turn in turns for each in turn.citations)
    return Gathered(cited=cited, found=unplaced(pages(call for turn in turns for call in turn.provider_calls)))


def _is_of_sub_agent(item_id: str) -> bool:
    return ids.outer_call_id(item_id) != ids.call_of_item(item_id)


def is_in_transcript(turn: Outline) -> bool:
    return turn.has_task and not (turn.result and turn.run.turn in turn.result.set_aside)


async def failed_turn(past: Past, outline: Outline) -> FailedTurn:
    assert outline.turn
    run_id = outline.run.id
    made = await effects.effects(past.journal, run_id, outline.after, one_turn=True)
    below = _of_sub_agents(made, run_id)
    untrusted: list[str] = []
    for quoted in dict.fromkeys(each.run_id for each in below):
        with suppress(RunNotFoundError):
            untrusted += (await past.end(quoted)).trail.untrusted
    return FailedTurn(
        after=outline.after,
        message_id=outline.turn.message_id,
        is_in_transcript=is_in_transcript(outline),
        steering=outline.steering,
        calls_of_sub_agents=_listed(STANDING, below),
        all_calls=_listed(MADE_BEFORE, _standing(made)),
        untrusted=tuple(dict.fromkeys(untrusted)),
        more_calls=await second_try.note(past, outline),
        was_answered=_was_answered(outline),
    )


async def calls_of_sub_agents(past: Past, outline: Outline) -> str:
    """Return the effects that stand of this run's sub-agents, and of those of the runs that it retries, in words."""
    made = await effects.effects(past.journal, outline.run.id, outline.after, one_turn=outline.turn is not None)
    return _listed(MADE_BY_OTHERS, [each for each in _standing(made) if ids.id_above(each.run_id)])


def _was_answered(outline: Outline) -> bool:
    """Its answer then stays in a retry's transcript, since someone has read it."""
    return bool(outline.result and not outline.result.error)


def still_open(run_id: str) -> ConfigError:
    return ConfigError(f"Run {run_id!r} hasn't ended. Steer it, or wait for its result and then follow up.")


def _standing(made: Sequence[Effect]) -> list[Effect]:
    return [each for each in made if each.tool and each.state != "undone"]


def _of_sub_agents(made: Sequence[Effect], run_id: str) -> list[Effect]:
    return [each for each in _standing(made) if each.run_id.startswith(ids.prefix_below(run_id))]


def _listed(heading: str, made: Sequence[Effect]) -> str:
    lines = [f"- {quote(each.tool, to_json(each.arguments).decode())}: {each.state}" for each in made]
    return clip("\n".join([heading, *lines]), RESULT_LIMIT) if lines else ""


async def _untrusted_below(past: Past, above: Trail) -> tuple[str, ...]:
    """The notes quote the calls of sub-agents, also of those that never got to answer."""
    sources = above.untrusted
    for run_id in (call.sub_agent for call in above.calls or () if call.sub_agent):
        with suppress(RunNotFoundError):  # Then nothing of it is quoted either.
            sources += await _untrusted_below(past, (await past.end(run_id)).trail)
    return sources
