"""A run, its sub-agent and that one's sub-agent, each on its own loop, with people who decide at any of them.

Signals wait in each run's mailbox, and the runs take their turns in any order. While no worker is up, the clock goes on
and the mailboxes fill. The people remember every item that they ever saw, also those of an earlier run with this id.
"""

import json
from dataclasses import dataclass, field

from endstop import Budget, Call, Pending, ToolResult, Turn
from endstop.loop import core, opening, trail
from endstop.loop.versions import VERSIONS
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.models import Reply
from endstop.records.spec import RunInput, Settings, Spec, ToolSpec
from endstop.workflows.view import RunView

TIMEOUT = 30
SPEC = Spec(
    key="agent",
    settings=Settings(model="m", budget=Budget(max_llm_calls=4)),
    tools=(
        ToolSpec(name="pay", description="", parameters={}, approval_timeout=TIMEOUT),
        ToolSpec(name="helper", description="", parameters={}, delegates=True),
    ),
)


@dataclass
class Member:
    view: RunView
    mailbox: list = field(default_factory=list)
    in_flight: list = field(default_factory=list)
    journal: list = field(default_factory=list)
    has_ended: bool = False


@dataclass
class Sent:
    """A decision, with the item as its sender saw it. Each asking has an amount of its own, in `n`."""

    run_id: str
    seen: Pending
    signal: signals.Decision
    at: float

    @property
    def allows(self):
        return isinstance(self.signal, signals.Approval) and (self.signal.arguments or self.seen.arguments)


class Family:
    def __init__(self, random, versions, earlier=None):
        """`versions` has the loop's version for each depth. `earlier` is a family whose ids this one reuses."""
        self.random, self.versions, self.now = random, versions, 1_000.0
        self.uid, self.seen = f"{random.getrandbits(64):x}", list(earlier.seen) if earlier else []
        self.members, self.sent, self.paid = {}, {}, []
        self.begin("top", RunInput(agent="agent", input="Go."))

    def begin(self, id, request):
        state = opening.begin(VERSIONS[self.versions[id.count("/")]], request, id, self.uid + id, self.now)
        self.members[id] = Member(RunView(state))

    def run(self):
        for _ in range(5_000):
            if not (living := [id for id, each in self.members.items() if not each.has_ended]):
                return self
            chance = self.random.random()
            if chance < 0.03:  # No worker is up for a while, and people go on deciding.
                for _ in range(self.random.randrange(4)):
                    self.decide()
                    self.now += self.random.choice([0, 10, TIMEOUT])
            elif chance < 0.2:
                self.decide()
            elif chance < 0.204:
                self.members[self.random.choice(living)].mailbox.append(signals.Cancel())
            else:
                self.now += self.random.choice([0, 0.1, 1])
                self.take_turn(self.random.choice(living))
        raise AssertionError("The runs didn't end.")

    def decide(self):
        if not self.seen:
            return
        random = self.random
        run_id, item = random.choice(self.seen if random.random() < 0.3 else self.seen[-5:])
        common = {"id": item.id, "token": f"t{len(self.sent)}", "sent_at": random.choice([None, self.now])}
        edit = signals.Approval(**common, arguments={"n": -len(self.sent) - 1})
        signal = random.choice([signals.Approval(**common)] * 3 + [edit, signals.Denial(**common)])
        if (member := self.members.get(run_id)) and not member.has_ended:
            self.sent[signal.token] = Sent(run_id, item, signal, self.now)
            member.mailbox.append(as_received(signal))

    def take_turn(self, id):
        """One workflow task: first the signals, then the end of a step or else the clock, and then new steps."""
        member = self.members[id]
        while member.mailbox:
            self.learn(id, member.mailbox.pop(0))
        over = [step for step in member.in_flight if self.can_end(step)]
        if over and self.random.random() < 0.8:
            member.in_flight.remove(step := self.random.choice(over))
            self.learn(id, core.Ended(step, self.outcome(id, step)))
        else:
            self.learn(id, core.Tick())
        if not member.view.state.lanes and self.random.random() < 0.1:
            member.view = RunView.restored(json.loads(member.view.carried("execution")))
        while not isinstance(step := core.next_step(member.view.state), do.Wait | do.Finish):
            self.learn(id, core.Started(step))
            self.start(member, step)
        member.has_ended = isinstance(step, do.Finish)

    def learn(self, id, fact):
        member = self.members[id]
        member.view.learn(fact, self.now)
        member.journal += (events := member.view.state.journal.events)
        self.seen += [(id, event.pending) for event in events if event.type == "asked"]

    def start(self, member, step):
        if isinstance(step, do.Interrupt):
            for child in (each for each in member.in_flight if isinstance(each, do.RunChild)):
                self.members[child.run_id].mailbox.append(signals.Abort())
            return
        member.in_flight.append(step)
        if isinstance(step, do.RunChild):
            self.begin(step.run_id, step.request)

    def can_end(self, step):
        return not isinstance(step, do.RunChild) or self.members[step.run_id].has_ended

    def outcome(self, id, step):
        random = self.random
        match step:
            case do.Prepare():
                return got.Prepared(spec=SPEC)
            case do.CallModel() if step.number > 2:
                return got.Replied(reply=Reply(turn=Turn(text="Done.")), verdict=got.Valid(value="Done."))
            case do.CallModel():
                names = random.choices(["pay", "helper"] if id.count("/") < 2 else ["pay"], k=random.choice([1, 2]))
                return got.Replied(reply=Reply(turn=Turn(calls=tuple(Call(name=name) for name in names))))
            case do.CallTool() if step.call.name == "helper":
                return got.Delegated(agent="agent", key="agent", task="Help.")
            case do.CallTool() if not step.approved or random.random() < 0.15:  # A deploy may change the values.
                return got.NeedsPerson(kind="approval", arguments={"n": random.getrandbits(48) + 1})
            case do.CallTool() if random.random() < 0.15:  # The policy is asked again, and denies.
                return returned(step, "denied")
            case do.CallTool():
                self.paid.append((id, step.call.id, json.loads(step.call.arguments)))
                return returned(step, "ok")
            case do.Collect():
                return returned(step, "ok")
            case do.CheckEdit():
                return got.Invalid(errors="No.") if random.random() < 0.25 else got.Valid(value=True)
            case do.Send():
                self.members[step.run_id].mailbox.append(as_received(step.signal))
            case do.RunChild():
                return got.Done(trail=trail.for_parent(self.members[step.run_id].view.state))
        return got.Done()

    def events(self, type):
        return [(id, event) for id, member in self.members.items() for event in member.journal if event.type == type]


def returned(step, status):
    return got.Returned(result=ToolResult(call_id=step.call.id, tool=step.call.name, status=status, content=status))


def as_received(signal):
    return signals.Received(signal.name, signal.model_dump(mode="json"))
