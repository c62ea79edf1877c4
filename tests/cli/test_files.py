"""Files and typed input on the command line."""

import io
import json
from pathlib import Path

import pytest
from PIL import Image
from rich.console import Console

from endstop import AgentConfig
from endstop.cli.display.lines import Narrator, print_lines
from endstop.records.events import Compacted
from endstop.testing import ScriptedModel

DESK = """
from pydantic import BaseModel

class Ticket(BaseModel):
    count: int = 0

desk = AgentConfig(name="desk", model=ScriptedModel(lambda request: request.messages[0].text).name, input_schema=Ticket)
"""


@pytest.fixture(autouse=True)
def scans(plain_environment):
    Path("scans").mkdir()
    Path("scans/notes.txt").write_bytes(bytes(100))
    for name in ("a.png", "b.pdf"):
        Image.new("RGB", (8, 8)).save(f"scans/{name}")


async def test_run_takes_json_and_files(cli, client, agents):
    ran = await cli("run", "-a", agents(DESK), '{"count": "2"}', "--file", "scans/a.png", "--file", "scans/b.pdf")
    assert (ran.status, ran.out) == (0, '{"count":2}\n[file: a.png]\n[file: b.pdf]\n')
    assert '{"count":2}\n     + a.png  PNG, 1 kB\n     + b.pdf  PDF, 1 page, ' in ran.err


async def test_start_and_steer_take_a_file_with_no_text(cli, client, serve):
    id = f"eye-{client.task_queue}"
    assert (await cli("start", "eye", "--file", "scans/a.png", "--id", id)).status == 0
    assert (await cli("steer", id, "--file", "scans/b.pdf")).status == 0
    await serve(AgentConfig(name="eye", model=(model := ScriptedModel(lambda _: "Seen.")).name))
    await client.get(id).result()
    assert [file.name for message in model.requests[0].messages for file in message.files] == ["a.png", "b.pdf"]
    shown = (await cli("show", id)).out
    assert "+ a.png  PNG" in shown and "Steered:\n       + b.pdf  PDF" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "-a", "agents.py", "--file", "gone.png"], "'gone.png' can't be read"),
        (["run", "-a", "agents.py", "Hello"], "It must be an object"),
        (["run", "-a", "agents.py"], "Missing argument 'INPUT'"),
        (["start", "desk", "--file", "scans/notes.txt"], "is not a PNG"),
        (["steer", "id", "Look.", "--file", "scans"], "Is a directory"),
        (["batch", "agents.py", "in.csv", "-o", "out.jsonl"], "in.csv: line 3: "),
    ],
)
async def test_bad_input_is_refused_before_any_server_is_asked(cli, agents, monkeypatch, arguments, message):
    monkeypatch.setattr("endstop.server.connect", None)
    agents(DESK)
    Path("in.csv").write_text("count\n1\nmany\n")
    refused = await cli(*arguments)
    assert refused.status == 2 and message in refused.err


async def test_a_batch_takes_a_folder_and_names_what_it_skips(launch, client, agents):
    ran = await launch("batch", agents(DESK), "scans", "-o", "out.jsonl").outcome()
    assert ran.status == 1 and "Skipped: The file 'notes.txt' can't be used. It is not a PNG" in ran.err
    assert "success     2\nskipped     1: notes.txt\n" in ran.out
    assert sorted(json.loads(row)["id"] for row in Path("out.jsonl").read_text().splitlines()) == ["a.png", "b.pdf"]


def test_files_that_leave_the_transcript_are_told_in_words():
    console = Console(file=io.StringIO())
    print_lines(console, Narrator("id").lines(Compacted(cursor=1, method="files", bytes_before=9, bytes_after=1)))
    assert "Some files were taken out of the transcript" in console.file.getvalue()
