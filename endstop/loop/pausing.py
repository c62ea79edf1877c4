"""A pause holds a run and the sub-agents below it. In a conversation it holds every turn, unless it names one.

What is in flight goes on to its end. Each run passes a pause or a resume on to its running sub-agents, and they to
theirs. A sub-agent that has yet to start is held like any other call.
"""

from endstop.loop import children
from endstop.loop.slots import ChildRunning
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.events import Paused, Resumed
from endstop.records.signals import Pause, Resume
from endstop.records.steps import Send

# Among the turns that are to begin paused, this stands for all of them.
EVERY_TURN = ""


def pause(state: State) -> State:
    if state.people.paused or state.ending:
        return state
    state = state.log(Paused()).with_(replace(state.people, paused=True))
    if not state.rules.pause_reaches_all:
        return state
    # A run can't see when a signal was sent. This one may have waited for a worker ever since the clock last moved,
    # so that time isn't counted as work.
    clock = state.clock
    return _tell_sub_agents(state.with_(replace(clock, worked=clock.worked - clock.last_worked, last_worked=0)))


def resume(state: State) -> State:
    if not state.people.paused:
        return state
    state = state.log(Resumed()).with_(replace(state.people, paused=False))
    return _tell_sub_agents(state) if state.rules.pause_reaches_all else state


def next_step(state: State) -> Send | None:
    """Tell one sub-agent how its parent now stands."""
    for slot in () if "send" in state.lanes else state.slots:
        if isinstance(slot, ChildRunning) and slot.is_owed_pause_news:
            return Send(run_id=children.run_id(state, slot.call), signal=Pause() if state.people.paused else Resume())
    return None


def started(state: State, step: Send) -> State:
    slots = tuple(
        replace(slot, is_owed_pause_news=False)
        if isinstance(slot, ChildRunning) and children.run_id(state, slot.call) == step.run_id
        else slot
        for slot in state.slots
    )
    return replace(state, slots=slots)


def keep_for_later(state: State, signal: Pause | Resume) -> State:
    """Keep a pause for the turns that haven't begun. Otherwise a customer's message could lift an operator's pause.

    An older version keeps one that names its turn too, since the conversation may be on a newer one by then.
    """
    chat = state.chat
    lifts_all = isinstance(signal, Resume) and signal.turn in chat.in_turn
    kept = [turn for turn in chat.to_pause if turn != signal.turn and not (lifts_all and turn == EVERY_TURN)]
    is_waiting = any(message.id == signal.turn for message in (*chat.steering, *chat.queue))
    if isinstance(signal, Pause) and (is_waiting or (signal.turn == EVERY_TURN and state.rules.pause_reaches_all)):
        kept.append(signal.turn)
    return state.with_(replace(chat, to_pause=tuple(kept)))


def take_up(state: State) -> State:
    """Pause the running turn, if a pause was kept for it or for a message that has joined it."""
    chat = state.chat
    if not (chat.to_pause and chat.in_turn and state.rules.pause_reaches_all) or state.ending:
        return state
    later = tuple(turn for turn in chat.to_pause if turn not in chat.in_turn)
    is_held = later != chat.to_pause or EVERY_TURN in later
    return pause(state.with_(replace(chat, to_pause=later))) if is_held else state


def _tell_sub_agents(state: State) -> State:
    slots = (replace(slot, is_owed_pause_news=True) if isinstance(slot, ChildRunning) else slot for slot in state.slots)
    return replace(state, slots=tuple(slots))
