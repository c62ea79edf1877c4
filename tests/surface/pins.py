"""A surface as data: each public name with its facts. A release's pin is that data, in a file."""

import json
from pathlib import Path

from tests.surface import commands, environment, python, routes, rows, wire
from tests.surface.package import INTERNAL

RELEASES = Path(__file__).with_name("releases")
NAMES = Path(__file__).with_name("names.txt")


def surface(parts=(python, commands, environment, wire, rows, routes)):
    """The surface of the code that is imported."""
    found = {}
    for part in parts:
        for name, facts in part.describe():
            if not INTERNAL.match(name):
                found[name] = found.get(name, {}) | facts
    return dict(sorted(found.items()))


def releases():
    return {file.stem: json.loads(file.read_text()) for file in sorted(RELEASES.glob("*.json"))}


def write_release(version):
    """Raises `FileExistsError` if the version is pinned already."""
    lines = [f"{json.dumps(name)}: {json.dumps(facts, sort_keys=True)}" for name, facts in surface().items()]
    with (RELEASES / f"{version}.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def write_names():
    NAMES.write_text("".join(f"{name}\n" for name in surface()))
