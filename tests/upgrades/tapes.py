"""Tapes of the pure loop: the facts that random runs met, each with a digest of what the loop made of it.

`python -m tests.upgrades.tapes` freezes the newest version, when it is released. It overwrites nothing.
"""

import json
import lzma
from dataclasses import asdict
from hashlib import blake2b
from pathlib import Path
from random import Random

from endstop import Budget, Pending, Usage, UserMessage
from endstop.loop import core
from endstop.loop.versions import latest
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.spec import Lineage, RunInput, Settings, Spec
from tests.loop.world import SUBMIT, TOOLS, World

FOLDER = Path(__file__).parent / "versions"
RUNS = 300


def decided(state):
    """A digest of the last fact's events and of the next step. A field that is added later doesn't change it."""
    step = core.next_step(state)
    records = [(event.type, event) for event in state.journal.events] + [(getattr(step, "lane", ""), step)]
    dumps = [(name, record.model_dump(mode="json", exclude_defaults=True)) for name, record in records]
    return blake2b(json.dumps(dumps, sort_keys=True).encode(), digest_size=2).hexdigest()


class Recorder(World):
    """The world of the property test, with the corners that it leaves out."""

    def __init__(self, seed):
        random = Random(seed)
        parent = Lineage(run_id="up", call_id="call_1", key="agent", ancestors=("up",), max_tokens=90_000)
        extra = random.choice([{}, {}, {"parent": parent}, {"after": "earlier"}])
        request = RunInput(agent="agent", input="t" * random.choice([10, 10, 1_000, 20_000]), **extra)
        super().__init__(any_spec(random), random, random.choice([0, 0.03, 0.1, 0.3]), request)
        self.tape = {"request": request.model_dump(mode="json"), "now": self.now, "facts": []}

    def check_request(self, state, step): ...

    def learn(self, fact):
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
            case _:
                entry = ["signal", fact.name, fact.model_dump(mode="json") if hasattr(fact, "token") else fact.data]
        self.tape["facts"].append([self.now, decided(self.view.state), *entry])

    def continue_as_new(self):
        if self.view.state.slots or self.odd():
            self.tape["facts"].append([self.now, None, "carry", json.loads(self.view.carried("execution"))])
        super().continue_as_new()

    def any_signal(self, state):
        if self.random.random() < 0.7:
            return super().any_signal(state)
        id = self.random.choice([slot.call.id for slot in state.slots] + ["nobody"]) + ".call_1"
        pending = Pending(id=id, kind="approval", agent="helper", tool="pay", arguments={})
        texts = [signals.Steer(text=text) for text in (" ", "s" * 200_000, "s" * 300_000)]
        late = signals.Denial(id=id.partition(".")[0], by="someone", reason="No.", sent_at=self.now)
        relays = [signals.Relay(id=id, pending=pending, key="agent/helper")] * 4 + [signals.Relay(id=id)]
        return self.random.choice([*texts, late, *relays, signals.Received("unheard_of", 1)])

    def outcome(self, step):
        if isinstance(step, do.Inherit):
            return got.Inherited(messages=(UserMessage(text="Earlier."),), more=not step.start)
        outcome = super().outcome(step)
        match outcome if self.random.random() < 0.3 else None:
            case got.Failed():
                kind = self.random.choice(["transient", "transient", "config"])
                return got.Failed(kind=kind, message="no", text="So", retry_after=self.random.choice([0, 8, 900]))
            case got.Lost():
                return got.Lost(reason="lost", text="so far", usage=Usage(output_tokens=1, unpriced_calls=1))
            case got.NeedsPerson(kind="approval"):
                return got.NeedsPerson(kind="question", arguments={"question": "Sure?"})
            case got.Replied(verdict=None) if self.odd(0.5):
                verdict = self.random.choice([got.Unparsed(advice="Use JSON."), got.Misconfigured(message="gone")])
                return outcome.model_copy(update={"verdict": verdict})
        return outcome


def any_spec(random):
    def sometimes(limit):
        return limit if random.random() < 0.3 else None

    window = random.choice([None, 500, 2_000, 2_000, 8_000])
    budget = Budget(
        max_llm_calls=random.randint(1, 30),
        max_tool_calls=random.randint(1, 50),
        max_llm_retries=random.randint(1, 4),
        max_parse_retries=random.randint(0, 4),
        max_rejections=random.randint(0, 2),
        max_tokens=sometimes(random.randint(1, 100_000)),
        max_cost_usd=sometimes(random.uniform(0.001, 1)),
        max_duration=sometimes(random.uniform(1, 100)),
        deadline=sometimes(random.uniform(1, 300)),
        max_outage=sometimes(random.uniform(1, 100)),
        on_max=random.choice(["stop", "wrap_up"]),
    )
    settings = Settings(
        model="first",
        fallbacks=random.choice([(), ("second",)]),
        summary_model=sometimes("second"),
        instructions="i" * random.choice([0, 100, 1_500]),
        budget=budget,
    )
    return Spec(
        key="agent",
        settings=settings,
        tools=TOOLS,
        withheld=("secret",),
        terminals=random.choice([(SUBMIT,), ()]),
        windows={"first": window, "second": window // 2} if window else {},
        has_accept=random.random() < 0.5,
        has_hooks=random.random() < 0.5,
        has_stores=random.random() < 0.5,
        grader=random.choice([None, "function", "model"]),
        traceparent=sometimes(f"00-{'1' * 32}-{'2' * 16}-01"),
    )


def record():
    for seed in range(RUNS):
        (recorder := Recorder(seed)).run()
        yield recorder.tape


def values(version):
    """A version's numbers and words, as flat JSON data."""
    flat = json.loads(json.dumps(asdict(version)))
    return {f"words.{name}": text for name, text in flat.pop("words").items()} | flat


if __name__ == "__main__":
    with (FOLDER / f"{latest().number}.values.json").open("x") as file:
        file.write(json.dumps(values(latest()), indent=1) + "\n")
    with lzma.open(FOLDER / f"{latest().number}.tapes.json.xz", "xt") as file:
        json.dump([*record()], file)
