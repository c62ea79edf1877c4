import asyncio
import json
import signal
import sys
from subprocess import PIPE

import pytest

from endstop import AgentConfig, ask_user
from endstop.cli import main
from endstop.cli.commands import batch
from endstop.cli.display import waiting
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call

AGENTS = """
import asyncio
from pathlib import Path

from endstop import AgentConfig, ToolResult, tool
from endstop.testing import ScriptedModel, call

@tool
def charge(order: str) -> str:
    print("What a tool prints is no part of the receipt.")
    with open("charges", "a") as file:
        print(order, file=file)
    return "Charged."

async def answer(request):
    order = request.messages[0].text
    if not isinstance(request.messages[-1], ToolResult):
        return call("charge", order=order)
    Path(f"reached-{order}").touch()
    while order >= "c" and not Path("release").exists():
        await asyncio.sleep(0.02)
    return order.upper()

till = AgentConfig(name="till", model=ScriptedModel(answer, name="till").name, tools=[charge])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("a\nb\nc\nd\ne\n")
    return tmp_path


@pytest.fixture
async def launch(client):
    processes = []

    async def launch(*arguments):
        command = [sys.executable, "-m", "endstop", "batch", *arguments, "in.txt", "--out", "out.jsonl"]
        processes.append(await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE))
        return processes[-1]

    yield launch
    for process in processes:
        if process.returncode is None:
            process.kill()
            await process.communicate()


def rows(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


async def test_a_batch_that_is_killed_with_its_worker_repeats_no_run_and_no_row(folder, launch):
    (folder / "agents.py").write_text(AGENTS)
    first = await launch("agents.py", "--concurrency=2")
    while not all((folder / f"reached-{order}").exists() for order in "cd"):
        assert first.returncode is None, await first.stderr.read()
        await asyncio.sleep(0.02)
    first.kill()
    await first.communicate()
    (out := folder / "out.jsonl").write_bytes(out.read_bytes()[:-40])
    (folder / "release").touch()

    second = await launch("agents.py:till", "--json")
    receipt, progress = await second.communicate()
    assert second.returncode == 0 and b"Resuming: 1 of 5" in progress and b"5/5: 0 failed" in progress
    assert json.loads(receipt)["endings"] == {"success": 5}
    assert sorted(row["parsed"] for row in rows(folder)) == list("ABCDE")
    assert sorted((folder / "charges").read_text().split()) == list("abcde")


async def test_a_signal_gives_the_receipt_so_far_and_the_same_command_finishes(folder, launch, serve):
    def answer(request):
        refused = request.messages[0].text == "b"
        return ModelError("permanent", "No.", status=400) if refused else request.context["customer"]

    first = await launch("loud", '--context={"customer": "c7"}')
    while not (folder / "out.jsonl").exists():
        assert first.returncode is None, await first.stderr.read()
        await asyncio.sleep(0.02)
    first.send_signal(signal.SIGTERM)
    receipt, remarks = await first.communicate()
    assert first.returncode == 130 and b"unfinished  5" in receipt and b"Run the same command" in remarks

    await serve(AgentConfig(name="loud", model=(model := ScriptedModel(answer)).name))
    second = await launch("loud", '--context={"customer": "c7"}')
    receipt = (await second.communicate())[0].decode()
    assert second.returncode == 1 and len(model.requests) == 5
    assert [line.split()[:2] for line in receipt.splitlines()[:3]] == [
        ["success", "4"],
        ["llm_permanent_error", "1"],
        ["unfinished", "0"],
    ]
    assert "p95" in receipt and {row["parsed"] for row in rows(folder)} == {"c7", None}


async def test_a_stalled_batch_says_what_it_waits_for(folder, client, serve, monkeypatch):
    remarks = asyncio.Queue()
    monkeypatch.setattr(batch, "PATIENCE", 0.1)
    for module in (batch, waiting):
        monkeypatch.setattr(module, "note", lambda words, *_: remarks.put_nowait(words))
    (folder / "one.txt").write_text("a")
    command = asyncio.create_task(batch.batch("asker", folder / "one.txt", folder / "out.jsonl"))
    assert (await remarks.get()).startswith("No worker is polling")

    model = ScriptedModel(call("ask_user", question="Which?"), "Done.")
    await serve(AgentConfig(name="asker", model=model.name, tools=[ask_user]))
    run = client.get((await remarks.get()).split()[1])
    await run.answer((await run.pending())[0].id, "That one.")
    assert await command == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("loud in.txt --out ./in.txt", "--out names the input file"),
        ("loud in.txt --out out.jsonl --format csv", 'in.txt: line 1: No column is named "input"'),
        ("loud gone.csv --out out.jsonl", "Can't read gone.csv"),
        ("gone.py in.txt --out out.jsonl", "There is no file 'gone.py'"),
        ("gone.py in.txt --out out.jsonl --task-queue q", "Drop --task-queue"),
        ("loud! in.txt --out out.jsonl", "can't be named 'loud!'"),
    ],
)
def test_misuse_is_refused_before_a_server_is_needed(folder, capsys, arguments, message):
    with pytest.raises(SystemExit) as exit:
        main(["batch", *arguments.split()])
    assert exit.value.code == 2 and message in capsys.readouterr().err
    assert [path.name for path in folder.iterdir()] == ["in.txt"]
