"""Tapes of the pure loop: the facts that random runs met, each with a digest of what the loop made of it.

`python -m tests.upgrades.tapes` freezes the newest version, when it is released. It overwrites nothing.
"""

import json
import lzma
from dataclasses import asdict
from functools import cache
from hashlib import blake2b
from pathlib import Path

from endstop.loop import admission, core, opening
from endstop.loop.versions import VERSIONS, latest
from endstop.records.signals import Abort, Received
from endstop.records.spec import RunInput
from endstop.workflows.view import RunView
from endstop.workflows.wire import pack, unpack_outcome

FOLDER = Path(__file__).parent / "versions"
FROZEN = sorted(int(path.name.partition(".")[0]) for path in FOLDER.glob("*.values.json"))


def decided(state):
    """A digest of the last fact's events and of the next step. A field that is added later doesn't change it."""
    step = core.next_step(state)
    records = [(event.type, event) for event in state.journal.events] + [(getattr(step, "lane", ""), step)]
    dumps = [(name, record.model_dump(mode="json", exclude_defaults=True)) for name, record in records]
    return blake2b(json.dumps(dumps, sort_keys=True).encode(), digest_size=2).hexdigest()


@cache
def tapes(number):
    return json.loads(lzma.decompress((FOLDER / f"{number}.tapes.json.xz").read_bytes()))


def begin(version, tape):
    if "request" in tape:  # Version 1's tapes begin with an input that was already admitted.
        return opening.begin(version, RunInput(**tape["request"]), "id", "uid", tape["now"])
    if "begins_on" in tape:  # A conversation that takes the tape's version at a later turn.
        version = VERSIONS[tape["begins_on"]]
    request, fault = admission.read_input(version, Received("", *tape["input"]))
    return opening.begin(version, request, "id", "uid", tape["now"], fault)


def play(number):
    """Where today's code first decides otherwise than a version's tapes, if it does."""
    for index, tape in enumerate(tapes(number)):
        view = RunView(begin(VERSIONS[number], tape))
        in_flight = {}
        for now, expected, *entry in tape["facts"]:
            match entry:
                case ["carry", carried]:
                    view = RunView.restored(carried)
                    continue
                case ["start"]:
                    fact = core.Started(step := core.next_step(view.state))
                    in_flight[getattr(step, "lane", None)] = step
                case ["end", lane, outcome]:
                    fact = core.Ended(in_flight.pop(lane), unpack_outcome(pack(outcome)))
                case ["late", id, outcome]:
                    fact = core.Late(id, unpack_outcome(pack(outcome)))
                case ["signal", name, data]:
                    fact = Received(name, data)
                case ["upgrade"]:
                    fact = core.Upgraded(number)
                case ["abort"]:
                    fact = Abort()
                case _:
                    fact = core.Tick()
            try:
                view.learn(fact, now)
            except Exception as error:
                return f"Tape {index} differs: {fact!r:.500} now raises {error!r}"
            if decided(view.state) != expected:
                return f"Tape {index} differs after {fact!r:.500}: {view.state.journal.events!r:.1000}"
    return None


def values(version):
    """A version's numbers and words, as flat JSON data."""
    flat = json.loads(json.dumps(asdict(version)))
    return {f"words.{name}": text for name, text in flat.pop("words").items()} | flat


def frozen_values(number):
    return json.loads((FOLDER / f"{number}.values.json").read_text())


def changed_values(number):
    """The names whose values are no longer those that the version was released with."""
    today = values(VERSIONS[number])
    return [name for name, value in frozen_values(number).items() if name not in today or today[name] != value]


if __name__ == "__main__":
    from tests.upgrades.tape_runs import record

    recorded = [*record()]
    with (FOLDER / f"{latest().number}.values.json").open("x") as file:
        file.write(json.dumps(values(latest()), indent=1) + "\n")
    with lzma.open(FOLDER / f"{latest().number}.tapes.json.xz", "xt") as file:
        json.dump(recorded, file)
