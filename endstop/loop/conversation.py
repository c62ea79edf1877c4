"""A conversation: one workflow in which the loop begins again for each message, on the transcript so far.

    idle ──► a turn, from its opening to its ending ──► idle ──► ... ──► closed

Messages reach the transcript in the order that they came, and stay there whatever becomes of their turns, unless they
are themselves at fault (`setting_aside.py`). They wait in one queue, and leave it only from its front: to begin a turn,
or to steer the one that is running. Only a reply to an open question never waits (`replying.py`).
"""

from typing import Any

from endstop.loop import closing, control, earlier_turns, handoffs, opening, pausing, replying, setting_aside
from endstop.loop.groups import Clock, Funds, Journal, OpenItem, People, Window
from endstop.loop.state import State
from endstop.records import signals as say
from endstop.records.data import replace, size
from endstop.records.errors import AgentCancelledError
from endstop.records.events import MessageReceived, SignalRefused, Steered, TurnEnded, TurnStarted
from endstop.records.result import AgentResult
from endstop.records.spec import RunInput


def receive(state: State, signal: say.Signal) -> State:
    """The signals that only a conversation takes, and those that are meant for one of its turns."""
    chat = state.chat
    match signal:
        case say.ChatMessage():
            return _message(state, signal)
        case say.Steer() if control.steered_as(state, signal.id):  # Its turn may have ended since.
            return control.steered_again(state, signal)
        case say.Undone() if state.kind == "conversation":
            return earlier_turns.note_undone(state, signal)
        case say.Close() if state.kind == "conversation":
            return state.with_(replace(chat, is_closed=True))
        case say.CloseIfIdle() if state.kind == "conversation":
            is_untouched = state.stage == "idle" and state.journal.cursor == signal.cursor
            return state.with_(replace(chat, is_closed=chat.is_closed or is_untouched))
        case say.Delivery() if (
            state.stage == "idle" and chat.is_closed and say.CloseIfIdle.name in state.rules.controls
        ):
            return control.refuse(state, signal, state.words.closed)  # No turn is left that could take it.
        case say.Abort() | say.Cancel(all_turns=True) if state.kind == "conversation":
            state = state.with_(replace(chat, is_closed=chat.is_closed or isinstance(signal, say.Abort)))
            for message in waiting(state):
                state = _withdraw(state, message)
        case say.Cancel() if meant := next((each for each in waiting(state) if each.id == signal.turn), None):
            return _withdraw(state, meant)
        case say.Pause() | say.Resume() if state.kind == "conversation":
            state = pausing.keep_for_later(state, signal)
    if isinstance(signal, say.Control) and (state.stage == "idle" or signal.turn not in ("", *chat.in_turn)):
        return control.refuse(state, signal, state.words.turn_not_running) if isinstance(signal, say.Steer) else state
    return control.receive(state, signal)


def waiting(state: State) -> tuple[say.ChatMessage, ...]:
    """The messages that have yet to reach the transcript."""
    return (*state.chat.steering, *state.chat.queue)


def is_at_start_of_turn(state: State) -> bool:
    """Whether a turn has begun and has done nothing yet. Only then may the conversation take a newer version."""
    has_begun_work = state.stage != "prepare" or state.has_task or "main" in state.lanes or state.ending
    return bool(state.chat.in_turn) and not has_begun_work


def advance(state: State, *, turn_is_over: bool) -> State | None:
    """The next thing that the queue leads to, or None if there is none."""
    chat = state.chat
    if chat.steering and not state.people.inbox:
        return state.with_(replace(chat, steering=(), in_turn=(*chat.in_turn, *(each.id for each in chat.steering))))
    if turn_is_over:
        return earlier_turns.after_turn(_end_turn(state))
    if not chat.queue:
        return None
    if state.stage == "idle":
        state = earlier_turns.before_turn(state.with_(replace(chat, queue=chat.queue[1:])), chat.queue[0])
        return _begin_turn(state, chat.queue[0])
    if any(each.when_busy == "interrupt" for each in chat.queue):
        # The model still reads an interrupted message, so that is checked first.
        if state.rules.sets_aside and setting_aside.may_need_check(state) and not opening.is_held_up(state):
            return None
        halted = closing.halt(state, AgentCancelledError(message=state.words.interrupted_by_message))
        return None if halted is state else halted
    first = chat.queue[0]
    steer = say.Steer(text=first.input, files=first.files)
    if first.when_busy != "steer" or not _fits_turn(state, first) or control.steering_fault(state, steer):
        return None
    return _steer(state.with_(replace(chat, queue=chat.queue[1:])), first)


def closes_at(state: State) -> float | None:
    """When an idle conversation closes by itself. Its clock began anew when its last turn ended."""
    close_after = state.request.close_after
    is_idle = state.stage == "idle" and not state.chat.is_closed
    return state.clock.started_at + close_after if close_after and is_idle else None


def close_if_forgotten(state: State) -> State:
    """Only the clock leads here, so a message that came while no worker was up is answered first."""
    is_over = (at := closes_at(state)) is not None and state.now >= at
    return state.with_(replace(state.chat, is_closed=True)) if is_over else state


def last_result(state: State) -> AgentResult[Any]:
    """What a closed conversation ends in."""
    unused = AgentResult[Any](run_id=state.run.id, error=AgentCancelledError(message=state.words.closed_unused))
    return state.chat.results[-1][1] if state.chat.results else unused


def _steer(state: State, message: say.ChatMessage) -> State:
    chat = replace(state.chat, steering=(*state.chat.steering, message))
    file_ids = (*chat.steered_files, *(file.id for file in message.files))[-state.rules.most_dropped_files :]
    state = setting_aside.remember(state.with_(replace(chat, steered_files=file_ids)), message.id, message.input)
    steer = say.Steer(text=message.input, files=message.files)
    return control.steer(state, steer, message.id if state.rules.marks_users_text else "")


def _reply(state: State, question: OpenItem, message: say.ChatMessage) -> State:
    """The message has just joined the queue. If it answers the question, it leaves that and joins this turn."""
    if not _has_same_rights(state, message):  # It is from someone else.
        return state
    # An answer is only text, of a result's size. Any more reaches the model as steering does.
    is_whole = not message.files and replying.as_answer(state, message) == message.input
    has_room = is_whole or not control.steering_fault(state, say.Steer(text=message.input, files=message.files))
    if not (has_room and _fits_turn(state, message)):
        return replying.make_way(state, question)
    state = state.with_(replace(state.chat, queue=state.chat.queue[:-1]))
    if is_whole:
        state = setting_aside.remember(state, message.id, message.input)
        state = state.with_(replace(state.chat, in_turn=(*state.chat.in_turn, message.id)))
        state = state.log(Steered(text=message.input, message_id=message.id))
    return replying.answer(state if is_whole else _steer(state, message), question, message)


def _fits_turn(state: State, message: say.ChatMessage) -> bool:
    """A message must not be acted on with another's authority, or unchecked."""
    is_checked = not (message.inline_files or (state.spec.has_input_schema and not message.variant))
    if state.rules.sets_aside and not (message.variant and message.variant.checks_input):
        # Until the agent has been described, it isn't known whether the message has a schema to fit.
        is_checked = is_checked and bool(state.spec.settings.model) and not state.spec.has_input_schema
    return is_checked and _has_same_rights(state, message) and not state.ending


def _has_same_rights(state: State, message: say.ChatMessage) -> bool:
    request, rights = state.request, _rights(earlier_turns.lasting_request(state), message)
    return rights == {"context": request.context, "allowed_tools": request.allowed_tools}


def _rights(before: RunInput, message: say.ChatMessage) -> dict[str, Any]:
    """A message with a context says all there is to say of its sender, so an earlier allowlist isn't its own."""
    if message.context is not None:
        return {"context": message.context, "allowed_tools": message.allowed_tools}
    allowed = before.allowed_tools if message.allowed_tools is None else message.allowed_tools
    return {"context": before.context, "allowed_tools": allowed}


def _message(state: State, message: say.ChatMessage) -> State:
    chat, rules, words = state.chat, state.rules, state.words
    known = (*chat.in_turn, *(each.id for each in waiting(state)), *(id for id, _, _ in chat.answered))
    if message.id in known:
        return state
    if state.kind != "conversation":
        reason = words.no_conversation
    elif chat.is_closed:
        reason = words.closed
    elif (
        len(chat.queue) >= rules.most_queued
        or sum(len(each.input) for each in (*chat.queue, message)) > rules.largest_queue
    ):
        reason = words.queue_full.format(count=rules.most_queued, size=rules.largest_queue)
    else:
        event = MessageReceived(id=message.id, text=state.brief(message.input), when_busy=message.when_busy)
        refused = tuple(each for each in chat.refused if each[0] != message.id)
        state = state.with_(replace(chat, queue=(*chat.queue, message), refused=refused)).log(event)
        question = replying.open_question(state)
        is_reply = message.when_busy != "interrupt" and not isinstance(message, say.RetryTurn)
        return _reply(state, question, message) if question and is_reply else state
    state = state.with_(replace(chat, refused=(*chat.refused, (message.id, reason))[-rules.most_refused :]))
    return state.log(SignalRefused(signal=message.name, reason=reason, token=message.token))


def _withdraw(state: State, message: say.ChatMessage) -> State:
    if message in state.chat.steering:
        state = control.unsteer(state, message.input)
    steering, queue = (
        tuple(each for each in line if each != message) for line in (state.chat.steering, state.chat.queue)
    )
    result = AgentResult[Any](run_id=state.run.id, error=AgentCancelledError(message=state.words.withdrawn))
    state = state.with_(replace(state.chat, steering=steering, queue=queue))
    return _record(state, (message.id,), state.journal.cursor, result)


def _begin_turn(state: State, message: say.ChatMessage) -> State:
    before = state.request
    request = before.model_copy(
        update={name: getattr(message, name) for name in ("input", "files", "inline_files", "variant", "traceparent")}
        | _rights(before, message)
    )
    chat = replace(state.chat, in_turn=(message.id,), began_after=state.journal.cursor, last_spec=state.spec)
    state = replace(state, request=request, stage="prepare", has_task=False, spec=opening.unknown_spec(state))
    state = replace(state, run=handoffs.current_run(state).model_copy(update={"turn": message.id}))
    return state.with_(chat, Clock(started_at=state.now, now=state.now)).log(TurnStarted(id=message.id))


def _end_turn(state: State) -> State:
    """Only the transcript, the trail, the agent that has them, and what may yet come go on to the next turn."""
    chat, request = state.chat, state.request
    state = setting_aside.leave_turn(state)
    if names := state.undoing.undone_quoted or state.undoing.undone:
        state = state.tell(state.words.were_undone.format(names=", ".join(names)))
    texts = [each.input for each in chat.steering]  # They get a turn of their own.
    result = closing.result(state)
    result = result.model_copy(update={"undelivered": tuple(text for text in result.undelivered if text not in texts)})
    state = _record(state, chat.in_turn, chat.began_after, result)
    chat = replace(state.chat, in_turn=(), steering=(), queue=waiting(state), last_spec=None)
    journal, keeps_prefix = state.journal, state.rules.keeps_prefixes
    return State(
        version=state.version,
        run=state.run.model_copy(update={"turn": ""}),
        request=request.model_copy(update={"input": "", "files": (), "inline_files": (), "variant": None}),
        spec=state.chat.last_spec or state.spec,
        stage="idle",
        # The turn's notes go, and thinking was signed over them. The next turn finds which: see `prefixes.py`.
        transcript=state.transcript if keeps_prefix or not state.notes else state.transcript.stale(),
        window=Window(first_dropped_note=state.notes[0].position if keeps_prefix and state.notes else 0),
        calls_named=state.calls_named,
        clock=Clock(started_at=state.now, now=state.now),
        funds=Funds(calls_before=len(state.conduct.trail)),
        schemas=state.schemas,
        losses=state.losses,
        people=People(steer_ids=state.people.steer_ids, settled=state.people.settled),
        mail=state.mail,
        conduct=state.conduct,
        team=replace(state.team, handoffs=0, handing_to=None),
        chat=replace(
            chat,
            total_usage=chat.total_usage + result.usage,
            total_delegated=chat.total_delegated + state.spent.delegated,
        ),
        journal=Journal(events=journal.events, cursor=journal.cursor, reported=journal.cursor),
    )


def _record(state: State, ids: tuple[str, ...], began_after: int, result: AgentResult[Any]) -> State:
    """Every result is in the journal. The latest are kept at hand too, for those who are waiting for them."""
    state = state.log(TurnEnded(ids=ids, result=result))
    chat, rules, cursor = state.chat, state.rules, state.journal.cursor
    results = (*chat.results, (cursor, result))[-rules.most_results :]
    while len(results) > 1 and size(results) > rules.largest_text:
        results = results[1:]
    answered = (*chat.answered, *((id, began_after, cursor) for id in ids))[-rules.most_message_ids :]
    to_pause = tuple(turn for turn in chat.to_pause if turn not in ids)
    return state.with_(replace(chat, answered=answered, results=results, to_pause=to_pause))
