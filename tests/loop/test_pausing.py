"""A pause in the pure loop, at moments that a real run can't be made to stop at."""

from random import Random

import pytest

from endstop import Budget
from endstop.loop import core
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.spec import RunInput, Settings, Spec
from tests.loop.world import TOOLS, World

SPEC = Spec(key="agent", settings=Settings(model="first", budget=Budget(max_duration=60)), tools=TOOLS)


def conversation(*sent):
    world = World(SPEC, Random(0), 0, RunInput(agent="agent", input="", conversation=True))
    for signal in sent:
        world.learn(signal)
    return world


def message(id, when_busy="queue"):
    return signals.ChatMessage(id=id, input=id, when_busy=when_busy)


def until_the_model(world):
    """Go on until a model call is next, or nothing is. Return whether one is."""
    while not isinstance(step := core.next_step(world.view.state), do.Wait | do.CallModel):
        world.learn(core.Started(step))
        if not isinstance(step, do.Interrupt):
            world.learn(core.Ended(step, world.outcome(step)))
    return isinstance(step, do.CallModel)


TWO = (message("a"), message("b"))
END_A = signals.Cancel(turn="a")


@pytest.mark.parametrize(
    ("sent", "is_held"),
    [
        ((*TWO, signals.Pause(turn="b"), END_A), True),
        ((*TWO, signals.Pause(turn="b")), False),
        ((*TWO, signals.Pause(turn="b"), signals.Resume(turn="b"), END_A), False),
        ((*TWO, signals.Pause(turn="a"), END_A), False),
        ((message("a"), message("b", "steer"), signals.Pause(turn="b")), True),
        ((*TWO, END_A, signals.Pause()), True),
        ((*TWO, signals.Pause(), END_A), True),
        ((message("a"), signals.Pause(), message("b", "interrupt")), True),
        ((signals.Pause(), *TWO, END_A), True),
        ((*TWO, signals.Pause(), signals.Resume(turn="b"), END_A), True),
        ((*TWO, signals.Pause(), signals.Resume(turn="a"), END_A), False),
        ((*TWO, signals.Pause(), END_A, signals.Resume()), False),
        ((signals.Pause(), message("a")), True),
        ((signals.Pause(), signals.Resume(), message("a")), False),
        ((signals.Pause(turn="a"), message("a")), False),
    ],
)
def test_a_pause_holds_the_turn_that_it_is_for_and_no_other(sent, is_held):
    world = conversation(*sent)
    assert until_the_model(world) != is_held
    world.learn(signals.Resume())
    assert until_the_model(world)


def test_a_pause_that_came_under_the_last_release_holds_a_turn_that_begins_under_this_one():
    world = conversation(core.Upgraded(2), *TWO, signals.Pause(turn="b"), END_A)
    while world.view.state.run.turn != "b":
        world.learn(core.Started(core.next_step(world.view.state)))
    world.learn(core.Upgraded(3))
    assert not until_the_model(world)


def test_a_pause_that_waited_for_a_worker_uses_no_working_time():
    world = World(SPEC, Random(0), 0)
    until_the_model(world)
    world.learn(core.Started(core.next_step(world.view.state)))
    world.now += 5
    world.learn(core.Tick())
    world.now += 1_000
    for signal in (signals.Steer(text="Hello."), signals.Pause(), signals.Resume(), signals.Pause(), signals.Resume()):
        world.learn(signal)
    assert (world.view.state.ending, world.view.state.clock.worked) == (None, 5)
