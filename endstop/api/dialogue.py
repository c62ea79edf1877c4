"""A run's transcript from the outside: what the user and the agent have said, as its events tell it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import to_json

from endstop.api.access import Caller
from endstop.api.streams import closed
from endstop.exceptions import RunNotFoundError
from endstop.records import events as on
from endstop.records.ids import retried_turn
from endstop.records.messages import Message, Turn, UserMessage
from endstop.records.result import AgentResult
from endstop.runs.handles.handle import RunHandle


async def messages_of(caller: Caller, run: RunHandle[Any]) -> list[Message]:
    messages: list[Message] = []
    has_answer, is_paused, turn = False, False, ""
    # Where each of the user's messages stands, by its id or a retry's, and each turn's id by the cursor before it.
    places: dict[str, int] = {}
    turns: dict[int | None, str] = {}
    async with aclosing(events_of(caller, run)) as events:
        async for whole in events:
            match event := caller.view.of(whole):
                case on.TurnStarted():
                    turn = turns[event.cursor - 1] = event.id
                    if (at := places.get(turns.get(retried_turn(turn), ""))) is not None:
                        places[turn] = at
                        messages[at] = messages[at].model_copy(update={"is_set_aside": False})
                case on.RunStarted():
                    places |= {turn: len(messages)} if turn else {}
                    messages.append(UserMessage(text=event.input, files=event.files))
                case on.Steered():
                    places[event.message_id] = len(messages)
                    messages.append(UserMessage(origin="steering", text=event.text, files=event.files))
                case on.ModelReplied():
                    if event.turn.text:
                        # A reply that its provider paused is one message, as it is one answer.
                        begun = messages.pop() if is_paused and isinstance(messages[-1], Turn) else Turn()
                        assert isinstance(begun, Turn)
                        moved = (each.moved(len(begun.text)) for each in event.turn.citations)
                        messages.append(Turn(text=begun.text + event.turn.text, citations=(*begun.citations, *moved)))
                    goes_on = isinstance(whole, on.ModelReplied) and whole.kind == "paused"
                    is_paused = goes_on and (is_paused or bool(event.turn.text))
                case on.TurnEnded():
                    for at in (places[id] for id in event.result.set_aside if id in places):
                        messages[at] = messages[at].model_copy(update={"is_set_aside": True})
                    messages, has_answer = _with_answer(messages, event.result), False
                case on.RunEnded():
                    # A retry begins a paused reply anew.
                    has_answer, is_paused = event.error is None, False
    # A plain run's answer is in none of its events.
    is_over = has_answer and (await run.status()).state == "ended"
    return _with_answer(messages, caller.view.of(await run.result())) if is_over else messages


async def events_of(
    caller: Caller, run: RunHandle[Any], *, until: on.RunStarted | None = None
) -> AsyncGenerator[on.Event, None]:
    """The events that the caller is shown. A retry or a fork has those that it kept of the run before it first.

    If `until` is the start of a fork of this run, they end where that fork was made.
    """
    async with closed(caller.view.events(run.events(follow=False))) as events:
        async for event in events:
            if until and until.fork_step and event.cursor > until.of_cursor and event.step >= until.fork_step:
                return
            has_start = isinstance(event, on.RunStarted) and event.retry_of == run.id  # The user said it only once.
            if isinstance(event, on.RunStarted) and not has_start and (earlier := await _earlier_run(caller, event)):
                async with aclosing(events_of(caller, earlier, until=event)) as before:
                    async for each in before:
                        has_start |= isinstance(each, on.RunStarted)
                        yield each
            if not has_start:
                yield event


async def _earlier_run(caller: Caller, started: on.RunStarted) -> RunHandle[Any] | None:
    if earlier := started.retry_of or started.fork_of:
        with suppress(RunNotFoundError):  # It has expired, or isn't this caller's.
            return await caller.run(earlier)
    return None


def _with_answer(messages: list[Message], result: AgentResult[Any]) -> list[Message]:
    """An answer that was a draft, or is typed, isn't the text of any reply that the outside was shown."""
    if result.error and result.output:  # The outside has this only of a reply that was stopped.
        return [*messages, Turn(text=result.output)]
    if result.error or not messages:
        return messages
    text = result.parsed if isinstance(result.parsed, str) else to_json(result.parsed).decode()
    is_said = isinstance(last := messages[-1], Turn) and last.text.strip() == text.strip()
    return messages if is_said else [*messages, Turn(text=text, citations=result.citations)]
