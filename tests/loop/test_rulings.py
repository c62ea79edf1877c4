"""The pure loop under a policy with a cap, in the world where anything may happen in any order."""

from collections import Counter
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from endstop.loop import rulings, trail, untrusted
from endstop.records import outcomes as got
from endstop.records import steps as do
from endstop.records.messages import NEVER_RAN
from endstop.records.spec import Spec
from endstop.records.trail import Trail
from tests.loop.test_conversation import Talk
from tests.loop.world import TOOLS, World, specs
from tests.support.quick import examples

RUNS = 150
CAP = 4
MARKS = {
    "read": {"read_only": False},  # It stands for an effect that needs no approval of its own.
    "pay": {"parallel": False},
    "helper": {"read_only": True},
    "wait": {"untrusted": True, "read_only": True},
    "transfer": {"read_only": True},
}
reached = Counter()


class UnderPolicy:
    """Its policy lets `CAP` calls to "read" through, by the trail that the run shows when the step begins."""

    def __init__(self, *arguments):
        self.seen, self.ran, self.has_fetched, self.has_read = {}, set(), False, False
        super().__init__(*arguments)

    def learn(self, fact):
        super().learn(fact)
        for event in self.view.state.journal.events:
            ran = event.type == "tool_ended" and event.result.status not in NEVER_RAN
            self.has_fetched |= ran and event.result.tool == "wait"
            self.has_read |= self.has_fetched and event.type == "model_started"

    def start(self, step):
        state = self.view.state
        if isinstance(step, do.CallStep):
            self.seen[step.call.id] = sum(call.tool == "read" for call in trail.calls_so_far(state))
            running = [each for each in self.in_flight if isinstance(each, do.CallStep) and each.lane in state.lanes]
            assert step.call.name != "pay" or all(each.call.name != "pay" for each in running), "Two ran at once."
        if isinstance(step, do.CallTool) and step.call.name in ("read", "pay") and self.has_read:
            mode = self.spec.settings.after_untrusted
            assert mode == "allow" or (mode == "ask" and step.approved), "An effect followed an untrusted result."
            reached[f"effect under {mode}"] += 1
        super().start(step)

    def outcome(self, step):
        outcome = super().outcome(step)
        if isinstance(step, do.RunChild) and isinstance(outcome, got.Done):
            sources = ("wait",) * (self.random.random() < 0.1)
            self.has_fetched |= bool(sources) and step.lane in self.view.state.lanes
            return got.Done(trail=Trail(untrusted=sources))
        return self.ruling(step) or got.Ruled() if isinstance(step, do.Rule) and outcome == got.Done() else outcome

    def ruling(self, step):
        if step.call.name == "read" and step.is_out_of_order:
            reached["out of order"] += 1
            return got.OutOfOrder()
        if step.call.name == "read" and self.seen[step.call.id] >= CAP:
            reached["over the cap"] += 1
            denied = self.returned(step).result.model_copy(update={"status": "denied"})
            return got.Returned(result=denied)
        if not step.approved and (step.call.name == "pay" or step.gate == "always"):
            return got.NeedsPerson(kind="approval", arguments={})
        return None

    def tool_outcome(self, step):
        if not step.ruling and (turned_away := self.ruling(step)):
            return turned_away
        if step.call.name == "read":
            self.ran.add(step.call.id)
            assert len(self.ran) <= CAP, "The cap was passed."
        return super().tool_outcome(step)


class Run(UnderPolicy, World):
    pass


class Chat(UnderPolicy, Talk):
    pass


@settings(
    max_examples=examples(RUNS),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
@given(specs(), st.integers(0, 2**32), st.sampled_from([0, 0.03, 0.1, 0.3]))
def any_run_keeps_to_its_policy(spec, seed, chaos):
    random = Random(f"{seed} {chaos} {spec.model_dump_json()}")
    changes = {
        "tools": tuple(tool.model_copy(update=MARKS[tool.name]) for tool in TOOLS),
        # Otherwise a deploy has brought the policy in since the run began.
        "is_under_policy": random.random() < 0.7,
        "settings": spec.settings.model_copy(
            update={"after_untrusted": random.choice(["ask", "ask", "deny", "allow"])}
        ),
    }
    kind, windows = (Run, spec.windows) if random.random() < 0.8 else (Chat, {})
    kind(spec.model_copy(update=changes | {"windows": windows}), random, chaos).run()


def test_a_cap_holds_and_no_effect_follows_an_untrusted_result_unapproved():
    any_run_keeps_to_its_policy()
    if examples(RUNS) == RUNS:
        assert reached.keys() == {"out of order", "over the cap", "effect under ask", "effect under allow"}


@pytest.mark.parametrize(
    ("owner", "name", "sabotage", "message"),
    [
        (rulings, "_is_ruling", lambda state: False, "The cap was passed"),
        (trail, "extend", lambda state, calls: state, "The cap was passed"),
        (untrusted, "read", lambda state: state, "An effect followed"),
        (Spec, "serial_tools", frozenset(), "Two ran at once"),
    ],
    ids=["rulings-overlap", "no-trail", "never-read", "all-parallel"],
)
def test_each_check_fails_under_a_sabotage(owner, name, sabotage, message, monkeypatch):
    monkeypatch.setattr(owner, name, sabotage)
    with pytest.raises(AssertionError, match=message):
        any_run_keeps_to_its_policy()
