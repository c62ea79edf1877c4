"""The pure loop as a conversation, in a world where messages and faults come at any moment."""

from random import Random

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from endstop import UserMessage
from endstop.loop import core
from endstop.records import signals
from endstop.records.spec import RunInput
from tests.loop.hook_checks import check_hooks
from tests.loop.world import World, check_conversation, specs
from tests.support.quick import examples


class Talk(World):
    def __init__(self, spec, random, chaos):
        super().__init__(spec, random, chaos, RunInput(agent="agent", input="", conversation=True))
        self.sent, self.heard, self.withdrawn = [], [], set()

    def learn(self, fact):
        before = self.view.state.transcript
        super().learn(fact)
        if (transcript := self.view.state.transcript) is not before:
            said = [each.text for each in transcript.messages if isinstance(each, UserMessage)]
            messages = [text for text in said if text.startswith("m")]
            assert len(messages) == len(set(messages))
            self.heard += [text for text in messages if text not in self.heard]

    def check_request(self, state, step):
        check_conversation(state.transcript.messages)
        assert step.trial or state.spent.llm_calls < state.budget.max_llm_calls

    def wait(self, wait):
        state, random = self.view.state, self.random
        if len(self.sent) == 8 and not state.chat.is_closed:
            self.learn(signals.Abort() if self.odd() else signals.Close())
        elif not state.chat.is_closed and (state.stage == "idle" or random.random() < 0.1):
            id = random.choice(self.sent) if self.sent and self.odd() else f"m{len(self.sent)}"
            self.sent += [id] if id not in self.sent else []
            way = random.choice(["queue", "queue", "steer", "steer", "interrupt"])
            self.learn(signals.ChatMessage(id=id, input=id, when_busy=way))
        elif self.odd(0.1):
            self.learn(signals.Cancel(turn=random.choice(self.sent)))
        elif stale := [step for step in self.in_flight if step.lane not in state.lanes]:
            self.in_flight.remove(stale[0])
            self.learn(core.Ended(stale[0], self.outcome(stale[0])))
        else:
            super().wait(wait)

    def start(self, step):
        # What an earlier turn gave up on never ends in this world.
        self.in_flight = [each for each in self.in_flight if each.lane in self.view.state.lanes]
        super().start(step)


@settings(
    max_examples=examples(120),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(specs(), st.integers(0, 2**32), st.sampled_from([0.03, 0.1, 0.3]))
def test_each_message_is_answered_once_and_reaches_the_transcript_in_order(spec, seed, chaos):
    # With no window, no message is compacted away in the very moment that it joins.
    world = Talk(spec.model_copy(update={"windows": {}}), Random(f"{seed} {spec.model_dump_json()}"), chaos)
    world.run()
    ended = [event for event in world.journal if event.type == "turn_ended"]
    withdrawn = {event.ids[0] for event in ended if "withdrawn before" in getattr(event.result.error, "message", "")}
    assert sorted(id for event in ended for id in event.ids) == world.sent
    assert world.heard == [id for id in world.sent if id not in withdrawn]
    set_aside = [id for event in ended for id in event.result.set_aside]
    assert len(set_aside) == len(set(set_aside)) and set(set_aside) <= set(world.heard)
    assert all((event.result.parsed is None) != (event.result.error is None) for event in ended)
    assert [event.cursor for event in world.journal] == list(range(1, len(world.journal) + 1))
    check_conversation(world.view.state.transcript.messages)
    check_hooks(world)
