"""A world for the pure loop in which anything may happen, in any order, and every request is checked."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from random import Random

from hypothesis import strategies as st

from endstop import AgentQuotaSpentError, Budget, Call, ToolResult, Turn, Usage, UserMessage
from endstop.loop import core, opening, outages
from endstop.loop.versions import latest
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.data import clip
from endstop.records.files import FileRef
from endstop.records.models import Reply, ToolSchema
from endstop.records.spec import RunInput, Settings, Spec, ToolSpec
from endstop.records.transcript import with_notes
from endstop.workflows.view import RunView

TOOLS = (
    ToolSpec(name="read", description="", parameters={}, idempotent=True),
    ToolSpec(name="pay", description="", parameters={}, approval_timeout=30, verifies=True),
    ToolSpec(name="helper", description="", parameters={}, idempotent=True, delegates=True),
    ToolSpec(name="wait", description="", parameters={}),
    ToolSpec(name="transfer", description="", parameters={}, idempotent=True),
)
SUBMIT = ToolSchema(name="submit", description="", parameters={})
KEYS = ("a", "b", "c")


def maybe(strategy):
    return st.none() | st.none() | strategy


budgets = st.builds(
    Budget,
    max_llm_calls=st.integers(1, 40),
    max_tool_calls=st.integers(1, 60),
    max_llm_retries=st.integers(1, 4),
    max_parse_retries=st.integers(0, 4),
    max_handoffs=st.integers(0, 3),
    max_rejections=st.integers(0, 2),
    max_tokens=maybe(st.integers(1, 100_000)),
    max_cost_usd=maybe(st.floats(0.001, 1)),
    max_duration=maybe(st.floats(1, 500)),
    deadline=maybe(st.floats(1, 900)),
    max_outage=maybe(st.floats(1, 100)),
    on_max=st.sampled_from(["stop", "wrap_up"]),
)


@st.composite
def specs(draw):
    window = draw(st.sampled_from([None, 500, 2_000, 2_000, 8_000]))
    settings = Settings(
        model="first",
        fallbacks=draw(st.sampled_from([(), ("second",)])),
        instructions="i" * draw(st.sampled_from([0, 100, 1_500, 6_000])),
        budget=draw(budgets),
    )
    return Spec(
        key="agent",
        settings=settings,
        tools=TOOLS,
        withheld=("secret",),
        terminals=draw(st.sampled_from([(SUBMIT,), ()])),
        windows={"first": window, "second": window // 2} if window else {},
        has_accept=draw(st.booleans()),
        has_hooks=draw(st.booleans()),
        has_stores=draw(st.booleans()),
        grader=draw(st.sampled_from([None, "function", "model"])),
    )


def check_conversation(messages):
    """What providers demand: each call is answered once, at once and in order, and nothing is empty."""
    owed, ids = [], set()
    assert not messages or isinstance(messages[0], UserMessage)
    for message in messages:
        if isinstance(message, ToolResult):
            assert message.call_id == owed.pop(0)
            assert message.text.strip()
            continue
        assert not owed
        if isinstance(message, Turn):
            owed = [call.id for call in message.calls]
            assert ids.isdisjoint(owed)
            ids.update(owed)
        assert message.text.strip() or owed
    assert not owed


class World:
    """Drives one run. `chaos` is how often something other than plain progress happens."""

    def __init__(self, spec, random, chaos, request=None):
        self.spec, self.random, self.chaos = spec, random, chaos
        self.now = 1_000.0
        self.task = "t" * random.choice([10, 10, 1_000, 5_000])
        request = request or RunInput(agent="agent", input=self.task)
        self.view = RunView(opening.begin(latest(), request, "id", "uid", self.now))
        self.given_up = []
        self.last_stop = "done"
        self.journal, self.in_flight, self.interrupted = [], [], set()
        self.requests, self.handled, self.approved, self.read = 0, [], set(), set()
        # The hooks' records, and each agent that was described with the cursor at which it was.
        self.records, self.described = [], []
        self.told_to_pause = set()
        # How many more calls a rate limit holds back, and each step that it held with the seconds that it did.
        self.limited_for, self.queued = 0, []
        self.held_by_quota = 0

    def run(self):
        for _ in range(20_000):
            step = core.next_step(self.view.state)
            if isinstance(step, do.Finish):
                return step.result
            if not self.view.state.lanes and self.odd(0.2):
                self.continue_as_new()
            elif isinstance(step, do.Wait):
                self.wait(step)
            else:
                self.start(step)
        raise AssertionError("The run didn't end.")

    def odd(self, weight=1.0):
        return self.random.random() < self.chaos * weight

    def learn(self, fact):
        self.view.learn(fact, self.now)
        self.journal += self.view.state.journal.events

    def continue_as_new(self):
        before, self.view = self.view.state, RunView.restored(json.loads(self.view.carried("execution")))
        assert self.view.state == before.with_(replace(before.journal, events=()))

    def start(self, step):
        state = self.view.state
        if isinstance(step, do.Interrupt):
            self.interrupted = set(step.lanes)
        else:
            assert step.lane not in state.lanes
            self.in_flight.append(step)
        if isinstance(step, do.CallModel | do.Summarise | do.CallTool | do.RunChild):
            assert not state.people.paused
            assert not state.ending
        if isinstance(step, do.RunHooks):
            self.records.append(step)
        if isinstance(step, do.Send) and isinstance(step.signal, signals.Pause):
            self.told_to_pause.add(step.run_id)
        if isinstance(step, do.Send) and isinstance(step.signal, signals.Resume):
            self.told_to_pause.discard(step.run_id)
        if isinstance(step, do.CallModel):
            self.check_request(state, step)
        assert sum(isinstance(each, do.CallTool | do.RunChild) for each in self.in_flight) <= 10
        self.learn(core.Started(step))

    def has_hooks(self, agent):
        """One agent of the team differs from the others, so that handoffs go to and from agents with no hooks."""
        return self.spec.has_hooks != (agent == "third")

    def check_sub_agents_are_held_as_their_parent_is(self, state):
        if not state.ending and "send" not in state.lanes:
            for step in self.in_flight:
                if isinstance(step, do.RunChild) and step.lane in state.lanes:
                    assert (step.run_id in self.told_to_pause) == state.people.paused

    def check_request(self, state, step):
        messages = state.transcript.messages
        check_conversation(with_notes(messages, step.notes))
        assert len({note.level for note in step.notes}) == len(step.notes)
        assert [m.text for m in messages if isinstance(m, UserMessage) and m.origin == "task"] == [self.task]
        # A trial repeats a part of the request that was refused, so steering that came since then waits.
        said = self.steering(messages) + list(state.people.inbox if getattr(step, "trial", None) else ())
        assert said == [event.text for event in self.journal if event.type == "steered"]
        assert self.tokens() <= self.spec.windows.get(step.model, float("inf")) + 1

    def steering(self, messages):
        return [m.text for m in messages if isinstance(m, UserMessage) and m.origin == "steering"]

    def tokens(self):
        transcript = self.view.state.transcript
        return (self.spec.size + transcript.size) // 4 + transcript.file_tokens

    def wait(self, wait):
        state, random = self.view.state, self.random
        self.check_sub_agents_are_held_as_their_parent_is(state)
        self.now += random.choice([0, 0.1, 2, 20] if self.odd() else [0.1])
        if self.odd(0.5):
            self.learn(self.any_signal(state))
        elif self.given_up and self.odd():
            id, step = random.choice(self.given_up)  # Some come twice.
            self.learn(core.Late(id, self.returned(step) if isinstance(step, do.CallTool) else got.Lost(reason="")))
        elif self.in_flight and not (state.ending and wait.until and self.odd()):
            step = self.in_flight.pop(random.randrange(len(self.in_flight)))
            self.learn(core.Ended(step, self.outcome(step)))
        elif state.people.paused and not state.ending:
            self.learn(signals.Resume())
        elif state.people.asks and not self.odd():
            self.learn(self.decision(random.choice(state.people.asks).pending.id))
        elif wait.until is not None:
            self.now = max(self.now, wait.until)
            self.learn(core.Tick())
        else:
            assert state.people.asks, "The run waits for nothing."

    def any_signal(self, state):
        some_id = self.random.choice([event.pending.id for event in self.asked()[-6:]] + ["nobody"])
        steer = signals.Steer(text=f"steer {state.journal.cursor}")
        choices = [steer, steer, signals.Pause(), self.decision(some_id), signals.Received("steer", {"txt": 1})]
        choices += [signals.Delivery(key=self.random.choice(KEYS), payload=f"delivery {state.journal.cursor}")] * 2
        return self.random.choice([*choices, signals.Cancel()] if self.odd() else choices)

    def decision(self, id):
        """Its sender may have seen any asking with this id, and its token is that event's cursor."""
        seen = [event.cursor for event in self.asked() if event.pending.id == id]
        on = {"id": id, "token": str(self.random.choice(seen or [0]))}
        edit, answer = signals.Approval(**on, arguments={"n": 0}), signals.Answer(**on, text="yes")
        return self.random.choice([signals.Approval(**on), edit, signals.Denial(**on), answer])

    def asked(self):
        return [event for event in self.journal if event.type == "asked"]

    def outcome(self, step):
        random = self.random
        if isinstance(step, do.Send):
            return got.Done()
        if self.odd(0.1):
            return got.Unstarted(reason="no worker")
        if isinstance(step, do.Prepare) and step.may_wait and self.odd(0.5):
            return got.Unavailable(message="away", patience=random.choice([1, 90]))
        if isinstance(step, do.CallModel | do.Summarise) and (held := self.quota(step)):
            return held
        if isinstance(step, do.CallModel) and step.trial:
            return self.trial_outcome()
        is_model_call = isinstance(step, do.CallModel | do.Summarise)
        if is_model_call and step.patience and (limited := self.rate_limit(step)):
            return limited
        if is_model_call and not step.must_send and self.odd(0.3):
            return got.Postponed(reason="down", down=random.random() < 0.8)
        if is_model_call and self.odd(0.3):
            refusals_are_free = self.spec.settings.budget.max_outage and outages.is_waited_out(self.view.state, step)
            self.requests += not refusals_are_free
            return got.Failed(kind="transient", message="later", later=True, retry_after=random.choice([None, 41]))
        self.requests += is_model_call
        self.requests += isinstance(step, do.Grade) and self.spec.grader == "model"
        if self.odd(0.2):
            self.given_up.append((f"step-{len(self.journal)}", step))
            return got.Lost(reason="lost", drained=self.odd(2), step_id=self.given_up[-1][0])
        match step:
            case do.Prepare():
                if step.lane in self.view.state.lanes and step.run.turn == self.view.state.run.turn:
                    self.described.append((self.view.state.journal.cursor, step.run.agent))
                own = {"key": step.run.key, "has_hooks": self.has_hooks(step.run.agent)}
                return got.Prepared(spec=self.spec.model_copy(update=own))
            case do.CallModel() | do.Summarise() if self.odd(0.7):
                kinds = ["transient"] * 4 + ["overflow", "overflow", "permanent"]
                return got.Failed(kind=random.choice(kinds), message="failed")
            case do.Summarise():
                text = "s" * random.choice([0, 100, 100, 50_000])
                return got.Replied(reply=Reply(turn=Turn(text=text)))
            case do.CallModel():
                self.read.update(self.steering(self.view.state.transcript.messages))
                return self.reply()
            case do.CallTool():
                return self.tool_outcome(step)
            case do.Collect():
                return self.returned(step).model_copy(update={"usage": Usage(output_tokens=50)})
            case do.Verify():
                return got.Valid(value=not self.odd())
            case do.CheckEdit():
                return got.Invalid(errors="no") if self.odd() else got.Valid(value=True)
            case do.Review():
                ask = got.NeedsPerson(kind="confirmation", arguments={})
                return random.choice([got.Valid(), got.Valid(), got.Invalid(errors="no"), ask])
            case do.RunHooks():
                return got.Done(warnings=("hook",) * self.odd())
            case do.Grade():
                return got.Done(scores={"s": 1}, usage=Usage(llm_calls=int(self.spec.grader == "model")))
            case _:
                return got.Done()

    def quota(self, step):
        """It has dice of its own, so that the other runs of this world go as they would without quotas."""
        dice = Random(f"{self.now} {len(self.journal)} {len(self.task)}")
        if not step.patience or dice.random() >= self.chaos / 6:
            return None
        self.held_by_quota += not getattr(step, "trial", None)
        cause = dice.choice(["no_room", "database", "spent", "spent"])
        resets_at = datetime.fromtimestamp(self.now + dice.choice([-1, 3, 100_000]), UTC)
        error = AgentQuotaSpentError(message="spent", quota="q", limit=1, used=1, resets_at=resets_at)
        hold = got.QuotaHold(cause=cause, error=error if cause == "spent" else None, waits=dice.random() < 0.7)
        if dice.random() < 0.2:
            self.learn(signals.Received(signals.QuotaChanged.name))
        return got.Postponed(reason="quota", down=False, waited=dice.choice([0, 1, 100]), quota=hold)

    def trial_outcome(self):
        """No cause is behind these verdicts, so they reach every finding, and contradict each other too."""
        self.requests -= not self.view.state.doubts.verdicts  # The refused call may turn out to be free.
        if self.odd():
            return self.random.choice([got.Lost(reason="lost"), got.Failed(kind="transient", message="failed")])
        is_taken = self.random.random() < 0.6
        return got.Replied(reply=Reply(turn=Turn())) if is_taken else got.Failed(kind="permanent", message="failed")

    def rate_limit(self, step):
        """A spell of it may last for good, so that only the run's own bound ends the wait."""
        self.limited_for = self.limited_for or self.random.choice([1, 1, 3, 3, 10, -1]) * self.odd(0.3)
        if not self.limited_for or (self.limited_for < 0 and self.odd(0.1)):
            self.limited_for = 0
            return None
        self.limited_for -= 1
        waited = step.patience.for_limit * self.random.choice([0, 0, 0.01, 1, 1])
        self.now += waited
        self.queued.append((step, waited))
        if self.random.random() < 0.5:
            return got.Postponed(reason="limited", down=False, limited=True, waited=waited)
        asked = self.random.choice([None, 0, 41])
        return got.Failed(
            kind="transient", message="limited", later=True, limited=True, waited=waited, retry_after=asked
        )

    def reply(self):
        random = self.random
        names = ["read"] * 6 + ["pay", "helper", "wait", "transfer"] + ["submit", "secret", "nonsense"] * self.odd()
        chosen = random.choices(names, k=random.choice([1, 1, 2, 3, 14]))
        if random.random() < 0.05 + self.chaos / 4:
            chosen = random.choice([["submit"], []])
        spread = random.choice([1, 2, 1000]) if self.chaos else 1000
        calls = tuple(Call(name=name, arguments=json.dumps({"n": random.randrange(spread)})) for name in chosen)
        turn = Turn(text=random.choice(["", " ", "text", "x" * 3_000]), calls=calls)
        stop = random.choice(["truncated", "paused", "discarded", "refused"]) if self.odd(0.3) else "done"
        # A model that has run out of room once often does so again, which is what exhausts a budget.
        if self.last_stop == "truncated" and random.random() < 0.6:
            stop = "truncated"
        self.last_stop = stop
        is_answer = chosen == ["submit"] if self.spec.terminals else not calls and turn.text.strip()
        verdict = got.Invalid(errors="wrong") if self.odd() else got.Valid(value="answer")
        usage = Usage(input_tokens=self.tokens(), output_tokens=10, cost_usd=0.01)
        reply = Reply(turn=turn, stop=stop, usage=usage)
        return got.Replied(reply=reply, verdict=verdict if is_answer and stop == "done" else None)

    def tool_outcome(self, step):
        if step.call.name == "helper":
            return got.Delegated(agent="helper", key="agent/helper", task="help")
        if step.call.name == "wait":
            return got.WaitBegun(key=self.random.choice([None, *KEYS]), seconds=self.random.choice([1, 50, 5_000]))
        if step.call.name == "transfer":
            return got.HandsOff(agent=self.random.choice(["agent", "second", "third"]))
        # A deploy may change what would run, and the call is then asked about again.
        if step.call.name == "pay" and (not step.approved or self.random.random() < 0.5):
            return got.NeedsPerson(kind="approval", arguments={"n": len(self.journal)})
        self.handled.append(step.call)
        return self.returned(step)

    def returned(self, step):
        content = clip("r" * self.random.choice([0, 50, 500, 4_000, 100_000]), step.limit)
        files = tuple(self.any_file() for _ in range(self.random.choice([1, 3, 25]) * self.odd(0.5)))
        result = ToolResult(call_id=step.call.id, tool=step.call.name, status="ok", content=content, files=files)
        return got.Returned(result=result)

    def any_file(self):
        id, tokens = f"{self.random.getrandbits(128):032x}", self.random.choice([1, 100, 3_000])
        return FileRef(id=id, name="f", media_type="image/png", size=5_000_000, tokens=tokens)
