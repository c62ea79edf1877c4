"""A budget that asks for more: in a family of runs that take their turns in any order, and in a run where all fails."""

from collections import Counter, defaultdict
from dataclasses import replace
from random import Random

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from endstop import Budget, Call, Turn, Usage
from endstop.loop import closing, limits
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.models import Reply
from endstop.records.spec import Settings
from tests.loop.family import SPEC, Family, as_received, returned
from tests.loop.hook_checks import check_hooks
from tests.loop.world import World, check_conversation, specs
from tests.support.quick import examples

TOKENS, COST = 100, 0.01
AMPLE = {"max_llm_calls": 999, "max_tool_calls": 999, "max_tokens": 10**9, "max_cost_usd": 999, "max_duration": 10**6}


class Team(Family):
    """What each model says depends only on the `plan` and on its place in the family, so two teams can be compared."""

    def __init__(self, plan, budgets, seed=0, answer="approve"):
        self.plan, self.budgets, self.answer = plan, budgets, answer
        self.requests, self.most_open, self.answered = defaultdict(list), 0, set()
        super().__init__(Random(seed), (3, 3, 3))

    def run(self):
        for _ in range(20_000):
            if not (living := [id for id, each in self.members.items() if not each.has_ended]):
                return self
            self.now += self.random.choice([0, 0.1, 1])
            self.take_turn(self.random.choice(living))
            self.decide()
        raise AssertionError("The runs didn't end.")

    def decide(self):
        top = self.members["top"]
        items = [each.pending for each in top.view.state.people.asks]
        self.most_open = max(self.most_open, len(items))
        for item in (each for each in items if each.id not in self.answered and self.random.random() < 0.3):
            self.answered.add(item.id)
            if self.answer == "approve":
                edit = {name: value * 2 for name, value in item.arguments.items()}
                top.mailbox.append(as_received(signals.Approval(id=item.id, arguments=dict.fromkeys(edit, 0))))
                top.mailbox.append(
                    as_received(signals.Approval(id=item.id, arguments=self.random.choice([None, edit])))
                )
            elif self.answer == "deny":
                top.mailbox.append(as_received(signals.Denial(id=item.id)))

    def outcome(self, id, step):
        match step:
            case do.Prepare():
                settings = Settings(model="m", budget=self.budgets[id.count("/")], detect_repeats=False)
                return got.Prepared(spec=SPEC.model_copy(update={"settings": settings}))
            case do.CallModel():
                self.requests[id].append((step.position, step.notes, step.wrap_up))
                names = () if step.wrap_up else self.plan(id, step.number)
                turn = Turn(text="" if names else "Done.", calls=tuple(Call(name=name) for name in names))
                reply = Reply(turn=turn, usage=Usage(input_tokens=TOKENS, cost_usd=COST))
                return got.Replied(reply=reply, verdict=None if names else got.Valid(value="Done."))
            case do.CallTool() if step.call.name == "pay":
                self.paid.append((id, step.call.id))
                return returned(step, "ok")
            case do.Collect():
                ended = self.result(step.run_id)
                status = "failed" if ended.error else "ok"
                return returned(step, status).model_copy(update={"usage": ended.usage, "cut_short": ended.cut_short})
        return super().outcome(id, step)

    def result(self, id="top"):
        return closing.result(self.members[id].view.state)

    def asked(self):
        return [event.pending for id, event in self.events("asked") if id == "top"]


def any_plan(seed):
    def plan(id, number):
        random, depth = Random(f"{seed} {id} {number}"), id.count("/")
        if number > Random(f"{seed} {id}").choice([1, 2, 3] if depth else [1, 2]):
            return []
        return random.choices(["pay", "helper"] if depth < 2 else ["pay"], k=random.choice([1, 2, 3]))

    return plan


def tight(random):
    small = {"max_llm_calls": 1, "max_tool_calls": 2, "max_tokens": 550, "max_cost_usd": 0.07, "max_duration": 40}
    return dict(random.sample(sorted(small.items()), random.choice([1, 1, 2, 5])))


def check_as_if_ample(seed):
    random, plan = Random(seed), any_plan(seed)
    given, below = tight(random), [Budget(on_max=random.choice(["stop", "wrap_up"])) for _ in range(2)]
    held = Team(plan, [Budget(**given, on_max="ask"), *below], seed).run()
    ample = Team(plan, [Budget(**{name: AMPLE[name] for name in given}, on_max="ask"), *below]).run()
    assert held.requests == ample.requests, "A model was sent other requests than under an ample budget."
    assert sorted(held.paid) == sorted(ample.paid), "A call was lost or made twice."
    assert held.result().ending == "success" and not ample.asked()
    assert held.most_open <= 1, "A person had several items at once."
    assert not [event for _, event in held.events("signal_refused") if event.signal == "relay"]
    final, usage = held.members["top"].view.state.budget, held.result().usage
    assert not final.max_tokens or usage.total_tokens < final.max_tokens + TOKENS * len(held.members)
    return held


def test_a_family_that_is_given_more_goes_on_as_if_it_had_had_that_from_the_start():
    reached = Counter()
    for seed in range(examples(16)):
        for item in check_as_if_ample(seed).asked():
            reached.update(f"{limit} {min(item.spending.held_sub_agents, 2)}" for limit in item.spending.ran_out)
    if examples(16) == 16:
        shared = [f"{limit} 2" for limit in ("max_tokens", "max_cost_usd", "max_duration")]
        assert reached.keys() >= {"max_llm_calls 0", "max_tool_calls 0", *shared}


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [
        (limits, "to_hurry_by", lambda state: (state.budget.max_llm_calls, state.budget.max_duration)),
        (limits, "asks_parent", lambda state: False),
    ],
)
def test_that_check_fails_if_a_model_is_hurried_or_a_sub_agent_is_not_held(monkeypatch, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(AssertionError, match="A model was sent other requests"):
        for seed in range(30):
            check_as_if_ample(seed)


@pytest.mark.parametrize("answer", ["deny", "let it expire"])
def test_a_family_that_is_refused_ends_within_the_budget_that_it_had(answer):
    endings = Counter()
    for seed in range(examples(12)):
        random = Random(seed)
        budget = Budget(**tight(random), on_max="ask", approval_timeout=20)
        # The middle run's own cap is lower than its share at times, and a person can raise only some of those.
        middle = Budget(
            max_tokens=random.choice([None, 250]), on_max=random.choice(["stop", "ask"]), approval_timeout=9
        )
        team = Team(any_plan(seed), [budget, middle, Budget(on_max="wrap_up")], seed, answer).run()
        assert team.members["top"].view.state.budget == budget
        own = [limit for item in team.asked() if "." not in item.id for limit in item.spending.ran_out]
        withdrawn = [event for _, event in team.events("decided") if event.decision == "withdrawn"]
        assert withdrawn or len(own) == len(set(own)), "A person was asked again for what they had refused."
        assert team.result().usage.total_tokens < (budget.max_tokens or 10**9) + 2 * TOKENS * len(team.members)
        endings.update(team.result(id).ending for id in team.members)
    assert examples(12) < 12 or endings.keys() >= {"success", "max_tokens", "max_cost", "max_llm_calls"}


def readers(*rounds):
    """The top run starts one sub-agent for each of these, which makes so many rounds of calls."""

    def plan(id, number):
        if id == "top":
            return ["helper"] * len(rounds) if number == 1 else []
        return ["pay"] if number <= rounds[int(id.rpartition("_")[2]) - 1] else []

    return plan


def test_a_share_that_a_sibling_left_unused_needs_no_person():
    for seed in range(5):
        team = Team(readers(0, 0, 7), [Budget(max_tokens=1_250, on_max="ask"), Budget()], seed).run()
        assert not team.asked() and team.result().usage.total_tokens == 1_200
        assert {team.result(id).ending for id in team.members} == {"success"}


def test_more_sub_agents_than_can_run_at_once_give_one_item_that_shows_their_work():
    team = Team(readers(*[3] * 12), [Budget(max_cost_usd=0.25, max_tool_calls=12, on_max="ask"), Budget()], answer=None)
    for _ in range(120):
        for id in [id for id, each in team.members.items() if not each.has_ended]:
            team.take_turn(id)
    [item], spent = team.asked(), sum(map(len, team.requests.values()))
    assert item.arguments == {"max_cost_usd": 0.5} and item.spending.held_sub_agents > 1
    assert item.spending.usage.total_tokens == spent * TOKENS and item.spending.done["pay"] == len(team.paid)
    assert team.members["top/call_1"].view.status().state == "waiting"

    team.now += 10_000
    team.answer = "approve"
    assert team.run().result().ending == "success" and len(team.paid) == 36
    assert all(each.view.state.clock.worked < 5_000 for each in team.members.values()), "A hold counted as work."


def test_a_sub_agents_own_limits_go_by_its_own_on_max():
    top = Budget(max_cost_usd=9, on_max="ask")
    stopped = Team(readers(5), [top, Budget(max_cost_usd=0.02)]).run()
    assert not stopped.asked() and stopped.result("top/call_1").ending == "max_cost"

    asking = Team(readers(5), [Budget(), Budget(max_tool_calls=4, on_max="ask")]).run()
    assert [(item.call_id, item.arguments) for item in asking.asked()] == [("call_1.hold", {"max_tool_calls": 8})]
    assert len(asking.paid) == 5 and not asking.events("approval_unused")

    # No person can give a sub-agent more than the run above it has.
    capped = Team(readers(5), [Budget(max_tokens=300), Budget(on_max="ask")]).run()
    assert not capped.asked() and capped.result().ending == "max_tokens"


def test_the_top_is_told_of_a_sub_agent_that_was_cut_short_two_levels_down():
    def plan(id, number):
        return [] if number > 1 else ["helper"] if id.count("/") < 2 else ["pay"] * 3

    result = Team(plan, [Budget(), Budget(), Budget(max_tool_calls=2)]).run().result()
    assert [(each.run_id, each.limit) for each in result.cut_short] == [("top/call_1/call_1", 2)]
    assert result.ending == "success" and "wanted more than 2 tool calls" in result.warnings[0]


class AskingWorld(World):
    def start(self, step):
        state = self.view.state
        if isinstance(step, do.CallModel | do.Summarise) and not getattr(step, "trial", None):
            assert not limits.gone(state.budget, limits.used(state)), "A model was called with no budget for it."
        super().start(step)

    def decision(self, id):
        item = self.view.state.open_item(id)
        if item and item.pending.kind == "budget" and len(self.asked()) < 6 and self.random.random() < 0.6:
            return signals.Approval(id=id)
        return super().decision(id)


def test_any_run_that_asks_ends_typed_within_what_it_was_given():
    reached = Counter()

    @settings(
        max_examples=examples(40),
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(specs(), st.integers(0, 2**32), st.sampled_from([0, 0.03, 0.1, 0.3]))
    def check(spec, seed, chaos):
        budget = replace(spec.settings.budget, on_max="ask", approval_timeout=15)
        spec = spec.model_copy(update={"settings": spec.settings.model_copy(update={"budget": budget})})
        world = AskingWorld(spec, Random(f"{seed} {chaos} {spec.model_dump_json()}"), chaos)
        result, asked = world.run(), {event.pending.id: event.pending for event in world.asked()}
        decided = [event for event in world.journal if event.type == "decided"]
        assert len(decided) == len(asked)
        for event in (each for each in decided if asked[each.id].kind == "budget"):
            reached[event.decision] += 1
            budget = replace(budget, **asked[event.id].arguments) if event.decision == "approved" else budget
        assert world.view.state.budget == budget or not world.view.state.model
        assert world.requests <= result.usage.llm_calls <= budget.max_llm_calls
        assert len(world.handled) <= result.usage.tool_calls <= budget.max_tool_calls
        calls = [call.id for event in world.journal if event.type == "model_replied" for call in event.turn.calls]
        assert sorted(event.result.call_id for event in world.journal if event.type == "tool_ended") == sorted(calls)
        check_conversation(world.view.state.transcript.messages)
        check_hooks(world)
        if result.ending in ("max_llm_calls", "max_tokens", "max_cost", "max_duration"):
            assert world.view.state.funds.denied, "A budget ended a run whose people were never asked."
        if world.view.state.spent.llm_calls and "handed_off" in {event.type for event in world.journal}:
            reached["handed off"] += budget != spec.settings.budget

    check()
    assert examples(40) < 40 or (+reached).keys() >= {"approved", "denied", "expired", "handed off"}
