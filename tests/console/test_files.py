"""What holds for the console's files, with no browser."""

import re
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
    assert set(CONSOLE.iterdir()) <= shipped


def test_no_script_can_turn_text_into_markup():
    ways = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|setHTML|DOMParser|document\.write|srcdoc|eval\(")
    assert [path.name for path in CONSOLE.glob("*.js") if ways.search(path.read_text())] == []


def test_the_filters_offer_every_state_and_ending():
    assert re.findall(r'"(\w+)"', (CONSOLE / "words.js").read_text()) == [*get_args(RunState), *ENDINGS]
