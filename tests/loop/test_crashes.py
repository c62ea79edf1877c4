"""The bound on the workers that one run's tools may take down."""

from random import Random

from endstop import Budget, Call, Turn
from endstop.loop import core
from endstop.records import outcomes as got
from endstop.records import steps as do
from endstop.records.models import Reply
from endstop.records.spec import Settings, Spec
from endstop.records.trail import Trail
from tests.loop.world import TOOLS, World

BUDGET = Budget(max_llm_calls=40, max_tool_calls=100)
SPEC = Spec(key="agent", settings=Settings(model="first", budget=BUDGET, detect_repeats=False), tools=TOOLS)
PLAIN, IDEMPOTENT, SUB_AGENT = "wait", "read", "helper"


class Crashing(World):
    """The model makes these `rounds` of calls, and then answers. A call with the argument "crash" loses its worker."""

    def __init__(self, *rounds):
        super().__init__(SPEC, Random(0), 0)
        self.rounds, self.losses = list(rounds), 0

    def reply(self):
        calls = [Call(name=name, arguments=f'"{how}"') for name, how in (self.rounds.pop(0) if self.rounds else ())]
        verdict = None if calls else got.Valid(value="answer")
        return got.Replied(reply=Reply(turn=Turn(text="text", calls=tuple(calls))), verdict=verdict)

    def outcome(self, step):
        if isinstance(step, do.RunChild):
            self.losses += 2
            return got.Done(trail=Trail(lost_workers=2))
        return super().outcome(step)

    def tool_outcome(self, step):
        if step.call.name == SUB_AGENT:
            return super().tool_outcome(step)
        if step.call.arguments == '"fine"':
            return self.returned(step)
        self.losses += 1
        return got.Lost(reason="lost", step_id=f"step-{self.losses}", drained=step.call.arguments == '"drain"')


def test_a_tool_that_is_lost_three_times_ends_the_run_when_it_is_called_again():
    world = Crashing(*[[(PLAIN, "crash")]] * 9)
    error = world.run().error
    assert (error.category, error.tool, error.count, world.losses) == ("tool_crashed", PLAIN, 3, 3)
    assert world.view.state.transcript.messages[-1].status == "not_run"


def test_the_attempts_of_an_idempotent_tool_count():
    world = Crashing(*[[(IDEMPOTENT, "crash")]] * 3)
    assert (world.run().ending, world.losses) == ("tool_crashed", 3)


def test_a_model_that_leaves_the_tool_alone_may_still_answer():
    assert Crashing([(IDEMPOTENT, "crash")], [(PLAIN, "fine")]).run().ending == "success"


def test_calls_that_one_death_takes_together_count_once():
    assert Crashing([(PLAIN, "crash")] * 5, [(PLAIN, "fine")]).run().ending == "success"


def test_a_drain_is_no_crash():
    assert Crashing(*[[(PLAIN, "drain")]] * 9).run().ending == "success"


def test_a_tool_that_returns_between_its_losses_has_a_wider_bound():
    world = Crashing(*[[(PLAIN, "crash")], [(PLAIN, "fine")]] * 15)
    assert (world.run().ending, world.losses) == ("tool_crashed", 8)


def test_the_losses_of_sub_agents_count_for_their_parent():
    world = Crashing(*[[(SUB_AGENT, "")]] * 9)
    error = world.run().error
    assert (error.category, error.tool, world.losses) == ("tool_crashed", SUB_AGENT, 4)


def test_the_count_survives_a_continue_as_new():
    class Continuing(Crashing):
        def learn(self, fact):
            super().learn(fact)
            if isinstance(fact, core.Ended) and not self.view.state.lanes:
                self.continue_as_new()

    world = Continuing(*[[(PLAIN, "crash")]] * 9)
    assert (world.run().ending, world.losses) == ("tool_crashed", 3)
