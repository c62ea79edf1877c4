"""What happens in the random runs of which tapes are made: the world of the property tests, and its corners."""

import json
from datetime import UTC, datetime

from endstop import Call, Pending, Turn, Usage, UserMessage
from endstop.loop import admission, conversation, core, opening
from endstop.loop.slots import ChildRunning
from endstop.loop.versions import VERSIONS, latest
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.effects import OtherRun, Undoable
from endstop.records.messages import Native
from endstop.records.models import Reply
from endstop.records.result import OpenWait
from endstop.records.spec import Settings, Variant
from endstop.workflows.view import RunView
from tests.loop.world import KEYS, World
from tests.upgrades.tape_facts import LaterFacts
from tests.upgrades.tapes import decided

VARIANT = Variant(key="agent", settings=Settings(model="first"), tools=(), code=(), checks_input=True)
FILE = {"file": "data:image/png;base64,AAAA", "name": "photo.png"}
# Some endings need the same thing to go wrong many times in a row.
TROUBLES = ("outage", "outage", "no worker", "repeats", "answers", "answers", "bad answers", "cut off")
TROUBLES += ("crashes", "refusals", "searches", "quota", "questions")


class Recorder(LaterFacts, World):
    """Drives one run, and writes each fact on its tape."""

    def __init__(self, spec, random, received, begins_on=None):
        super().__init__(spec, random, random.choice([0, 0.03, 0.1, 0.3]))
        version = VERSIONS[begins_on] if begins_on else latest()
        request, fault = admission.read_input(version, received)
        self.view = RunView(opening.begin(version, request, "id", "uid", self.now, fault))
        self.trouble = random.choice([None] * 18 + [*TROUBLES])
        self.tape = {"input": [received.data, received.unreadable], "now": self.now, "facts": []}
        self.tape |= {"begins_on": begins_on} if begins_on else {}

    def check_request(self, state, step): ...

    def run(self):
        self.learn(core.Tick())  # So that even a run that is refused at once leaves a digest.
        return super().run()

    def learn(self, fact):
        if isinstance(fact, signals.Signal) and not isinstance(fact, signals.Abort):
            fact = signals.Received(fact.name, fact.model_dump(mode="json", exclude_defaults=True))
        super().learn(fact)
        match fact:
            case core.Started():
                entry = ["start"]
            case core.Ended(step, outcome):
                entry = ["end", step.lane, outcome.model_dump(mode="json")]
            case core.Late(id, outcome):
                entry = ["late", id, outcome.model_dump(mode="json")]
            case core.Tick():
                entry = ["tick"]
            case core.Upgraded():
                entry = ["upgrade"]
            case signals.Abort():
                entry = ["abort"]
            case _:
                entry = ["signal", fact.name, fact.data]
        self.tape["facts"].append([self.now, decided(self.view.state), *entry])

    def continue_as_new(self):
        if self.odd():
            self.tape["facts"].append([self.now, None, "carry", json.loads(self.view.carried("execution"))])
        super().continue_as_new()

    def wait(self, wait):
        state, random = self.view.state, self.random
        children = [slot.call.id for slot in state.slots if isinstance(slot, ChildRunning)]
        if news := self.news_of_other_runs(children):
            self.now += 0.1
            self.learn(news)
        elif children and random.random() < 0.5:
            self.learn(self.from_child(random.choice(children)))
        elif state.people.asks and random.random() < 0.3:
            id = random.choice(state.people.asks).pending.id
            self.learn(self.decision(id).model_copy(update={"by": "someone", "sent_at": self.now}))
        else:
            super().wait(wait)

    def from_child(self, call_id):
        pending = Pending(id=f"{call_id}.call_1", kind="approval", agent="helper", tool="pay", arguments={})
        key, until = self.random.choice([None, *KEYS]), datetime.fromtimestamp(self.now + 60, UTC)
        wait = OpenWait(call_id="call_1", tool="wait", key=key, until=until)
        return self.random.choice(
            [
                signals.Relay(id=pending.id, pending=pending, key="agent/helper"),
                signals.Relay(id=pending.id),
                signals.Relay(id=call_id, waits=(wait,), is_idle=self.random.random() < 0.5),
                signals.Delivery(key=key or "a", payload="For the sub-agent."),
            ]
        )

    def any_signal(self, state):
        random = self.random
        if random.random() < 0.6:
            return super().any_signal(state) if random.random() < 0.7 else self.later_signal(state)
        call_id = random.choice([slot.call.id for slot in state.slots] + ["nobody"])
        return random.choice(
            [
                *(signals.Steer(text=text) for text in (" ", "s" * 200_000, "s" * 300_000)),
                signals.Steer(text="See this.", files=(self.any_file(),)),
                signals.Denial(id=call_id, by="someone", reason="No.", sent_at=self.now),
                signals.Delivery(key="long", payload="d" * 40_000),
                signals.Delivery(key=random.choice(KEYS), payload={"paid": True}),
                signals.ChatMessage(id="stray", input="Hello."),
                signals.Received("unheard_of", 1),
                signals.Received("steer", "In short."),
            ]
        )

    def outcome(self, step):
        return self.troubled(step) or self.with_later_facts(step, self.plain_outcome(step))

    def plain_outcome(self, step):
        random = self.random
        match step:
            case do.CallModel() if self.trouble == "outage" and random.random() < 0.9:
                return got.Failed(kind="transient", message="later", later=True)
            case do.CallModel() if self.view.state.transcript.file_tokens and random.random() < 0.1:
                return got.Failed(kind="permanent", message="Bad image.", bad_files=True)
            case do.Prepare() if step.known and self.view.state.team.path and random.random() < 0.3:
                return got.Prepared(spec=self.spec)  # A deploy removed the agent that it was handed to.
            case do.CallModel() if self.trouble == "no worker":
                return got.Unstarted(reason="no worker")
            case do.CallModel() if self.trouble == "repeats" and not step.trial:
                return got.Replied(reply=Reply(turn=Turn(calls=(Call(name="nonsense"),) * 4)), warnings=("Odd.",))
            case do.CallModel() if self.trouble == "cut off":
                return got.Replied(reply=Reply(turn=Turn(text="So"), stop="truncated"))
            case do.CallModel() if self.trouble in ("answers", "bad answers"):
                turn = Turn(calls=(Call(name="submit"),)) if self.spec.terminals else Turn(text="Done.")
                verdict = got.Valid(value="answer") if self.trouble == "answers" else got.Invalid(errors="no")
                return got.Replied(reply=Reply(turn=turn), verdict=verdict)
            case do.Review() if self.trouble == "answers":
                ask = got.NeedsPerson(kind="confirmation", arguments={})
                return random.choice([ask, ask, got.Invalid(errors="no"), got.Lost(reason="lost")])
            case do.Inherit():
                return got.Inherited(messages=(UserMessage(text="Earlier."),), more=not step.start)
            case do.Prepare() | do.ReadInput() | do.ListUndo() if self.odd(0.3):
                return got.Misconfigured(message="No such agent.")
            case do.Prepare() if step.known and random.random() < 0.7 and self.view.state.chat.last_spec.settings.model:
                return got.Prepared(spec=None, is_as_known=True)
            case do.ReadInput():
                return got.InputRead(text="Read.", files=tuple(self.any_file() for _ in step.request.inline_files))
            case do.ListUndo() | do.UndoCall() | do.RunUndo():
                return self.undo_outcome(step)
        outcome = super().outcome(step)
        return self.rarer(outcome) if random.random() < 0.3 else outcome

    def undo_outcome(self, step):
        random = self.random
        if random.random() < 0.15:
            return random.choice([got.Lost(reason="lost"), got.Unstarted(reason="no worker")])
        if isinstance(step, do.UndoCall):
            return random.choice([got.Reverted(state="undone")] * 2 + [got.Reverted(state="undo_failed", detail="No.")])
        if isinstance(step, do.RunUndo):
            return got.Undid(undone=("book",) * random.choice([0, 1, 250]), warnings=("Not all.",) * self.odd())
        effect = Undoable(cursor=9, call=Call(id="call_1", name="book"), key="agent", is_certain=True)
        items = random.choices([effect, effect, OtherRun(cursor=5, run_id="down", agent="helper")], k=3)
        return got.ToUndo(items=tuple(items) if random.random() < 0.6 else (), ancestors=("up",))

    def rarer(self, outcome):
        random = self.random
        match outcome:
            case got.Failed(later=False) if random.random() < 0.5:
                cause = random.choice(["bad_thinking", "bad_files"])
                return got.Failed(kind="permanent", message="refused", **{cause: True})
            case got.Failed():
                kind, after = random.choice(["transient", "transient", "config"]), random.choice([0, 8, 900])
                return got.Failed(kind=kind, message="no", text="So", retry_after=after, estimated=self.odd())
            case got.Lost():
                usage = Usage(output_tokens=1, unpriced_calls=1)
                return outcome.model_copy(update={"text": "so far", "usage": usage, "checkpoint": '{"row":7}'})
            case got.NeedsPerson(kind="approval"):
                question = got.NeedsPerson(kind="question", arguments={"question": "Sure?"})
                return random.choice([question, got.NeedsPerson.of("approval", {"n": 1}, {"n": "1"}, "It is large.")])
            case got.Returned():
                return outcome.model_copy(update={"value": '"receipt"', "rewritten": random.choice([None, {"n": 2}])})
            case got.Replied(verdict=None) if self.odd(0.5):
                verdict = random.choice([got.Unparsed(advice="Use JSON."), got.Misconfigured(message="gone")])
                return outcome.model_copy(update={"verdict": verdict})
            case got.Replied(reply=reply):
                return outcome.model_copy(update={"reply": self.richer(reply), "estimated": self.odd()})
        return outcome

    def richer(self, reply):
        """With thinking, with the request's own count of tokens, and with calls that can be undone."""
        native = Native(api=self.random.choice(["messages", "responses"]), model="first", items=({"thought": "t"},))
        calls = [call.model_copy(update={"name": "book"}) if call.name == "read" else call for call in reply.turn.calls]
        turn = Turn(text=reply.turn.text, calls=tuple(calls), native=native)
        return reply.model_copy(update={"turn": turn, "request_tokens": reply.usage.input_tokens // 2})


class Chat(Recorder):
    """A conversation, whose messages come at any moment."""

    def __init__(self, spec, random, begins_on=None, **options):
        super().__init__(
            spec, random, signals.Received("", {"agent": "agent", "conversation": True} | options), begins_on
        )
        self.sent, self.length = [], self.random.choice([0, 2, 4, 4, 6])

    def wait(self, wait):
        state, random = self.view.state, self.random
        is_due = not state.chat.is_closed and (state.stage == "idle" or random.random() < 0.1)
        if state.stage == "idle" and wait.until and random.random() < 0.2:
            self.now = max(self.now, wait.until)
            self.learn(core.Tick())
        elif state.chat.answered and not state.chat.is_closed and random.random() < (0.3 if is_due else 0.01):
            self.learn(self.about_an_earlier_turn(state))
        elif is_due and len(self.sent) >= self.length:
            self.learn(signals.Abort() if self.odd() else signals.Close())
        elif is_due or self.odd(0.1) or (state.people.asks and random.random() < 0.1):
            self.learn(self.message())
        elif (waiting := (*state.chat.steering, *state.chat.queue)) and random.random() < 0.04:
            self.learn(signals.Cancel(turn=random.choice(waiting).id))
        elif self.sent and self.odd(0.3):
            turn = random.choice(self.sent)
            cancels = [signals.Cancel(turn=turn), signals.Cancel(all_turns=True)]
            self.learn(random.choice([*cancels, signals.Steer(text="Also.", turn=turn), signals.Pause(turn=turn)]))
        else:
            super().wait(wait)

    def learn(self, fact):
        super().learn(fact)
        state = self.view.state
        if state.version < latest().number and state.chat.answered and conversation.is_at_start_of_turn(state):
            super().learn(core.Upgraded(latest().number))

    def message(self):
        random = self.random
        id = random.choice(self.sent) if self.sent and self.odd() else f"m{len(self.sent)}"
        self.sent.append(id)
        extras = [{"context": {"user": id}}, {"allowed_tools": ["read"]}, {"input": ["Look.", FILE]}, {"input": " "}]
        extras += [{"files": [self.any_file().model_dump(mode="json")]}, {"variant": VARIANT.model_dump(mode="json")}]
        message = {"id": id, "input": id * random.choice([1, 1, 300])}
        message["when_busy"] = random.choice(["queue", "queue", "steer", "steer", "interrupt"])
        return signals.Received("message", message | (random.choice(extras) if random.random() < 0.3 else {}))

    def start(self, step):
        # What an earlier turn gave up on never ends in this world.
        self.in_flight = [each for each in self.in_flight if each.lane in self.view.state.lanes]
        super().start(step)
