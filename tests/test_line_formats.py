"""What is written as one line is one line to every reader, even to one that splits as `str.splitlines` does."""

import json
import logging

from pydantic_core import to_json

from endstop.api.streams import frame
from endstop.batch import results
from endstop.batch.items import Item
from endstop.cli.display.output import print_json
from endstop.cli.logs import Formatter
from endstop.records.result import AgentResult

BREAKS = "".join(char for char in map(chr, range(0x3000)) if len(f"a{char}b".splitlines()) > 1)
RECORD = logging.LogRecord("endstop", logging.INFO, __file__, 0, f"a{BREAKS}b", None, None)


def test_an_event():
    [line, _] = frame(to_json(BREAKS).decode()).splitlines()
    assert json.loads(line.removeprefix("data: ")) == BREAKS and "\u2028" in BREAKS


def test_a_row_of_a_batch():
    written = results._line("batch", Item(id="1", input=BREAKS), AgentResult(run_id="r", parsed=BREAKS))
    [line] = written.decode().splitlines()
    assert json.loads(line)["parsed"] == BREAKS


def test_a_commands_json(capsys):
    print_json(BREAKS)
    [line] = capsys.readouterr().out.splitlines()
    assert json.loads(line) == BREAKS


def test_a_log_record():
    [line] = Formatter("json").format(RECORD).splitlines()
    assert json.loads(line)["message"] == RECORD.msg
    assert all(line.startswith("    ") for line in Formatter("text").format(RECORD).splitlines()[1:])
