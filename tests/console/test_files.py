"""What holds for the console's files, with no browser."""

import re
from hashlib import sha256
from pathlib import Path
from typing import get_args

from hatchling.builders.wheel import WheelBuilder

from endstop.records.result import RunState
from endstop.runs.finding.filters import ENDINGS

ROOT = Path(__file__).parents[2]
CONSOLE = ROOT / "endstop" / "console"


def test_every_file_is_in_the_wheel():
    shipped = {Path(file.path) for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    assert CONSOLE / "index.html" in shipped
    assert {path for path in CONSOLE.rglob("*") if path.is_file()} <= shipped


def test_each_library_is_as_its_makers_published_it_and_has_its_licence():
    vendor = CONSOLE / "vendor"
    listed = dict(re.findall(r"^\| `(\S+)` .* `(\w{64})` \|$", (vendor / "README.md").read_text(), re.MULTILINE))
    found = {path.relative_to(vendor).as_posix(): path for path in vendor.rglob("*.js")}
    assert {name: sha256(path.read_bytes()).hexdigest() for name, path in found.items()} == listed != {}
    assert all(path.with_name("LICENSE").exists() for path in found.values())


def test_no_script_can_turn_text_into_markup():
    ways = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|setHTML|DOMParser|document\.write|srcdoc|eval\(")
    assert [path.name for path in CONSOLE.glob("*.js") if ways.search(path.read_text())] == []


def test_the_filters_offer_every_state_and_ending():
    assert re.findall(r'"(\w+)"', (CONSOLE / "words.js").read_text()) == [*get_args(RunState), *ENDINGS]
