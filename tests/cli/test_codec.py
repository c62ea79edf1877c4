"""Encrypted runs, with their codec, with none, and with the wrong key."""

import asyncio
import os
import secrets
from pathlib import Path

import pytest
from temporalio.converter import DataConverter

from endstop import AgentConfig, Client, CodecError, ConfigError, File, RunNotFoundError, Worker, run_agent, tool
from endstop.batch import run_batch
from endstop.testing import ScriptedModel, call
from endstop.workflows.wire import WORKFLOW
from tests.support import samples
from tests.support.runs import histories, seen

CODEC = f"{Path(__file__).parents[2] / 'examples' / 'encryption.py'}:encrypted"


@tool(approval=True)
def pay(cents: int) -> str:
    return "paid"


model = ScriptedModel(lambda request: call("pay", cents=5) if request.messages[-1].text == "Pay." else "Secret.")
desk = AgentConfig(name="desk", model=model.name, tools=[pay])


@pytest.fixture
async def team(client, monkeypatch):
    monkeypatch.setenv("PAYLOAD_KEY", secrets.token_hex(32))
    with monkeypatch.context() as patch:
        patch.setenv("ENDSTOP_CODEC", CODEC)
        return await Client.connect()


async def test_every_command_names_the_flag_and_sends_nothing(cli, team, client, agents, worker_options, monkeypatch):
    done, waiting, chat, timed = (f"{client.task_queue}-{name}" for name in ("done", "waiting", "chat", "timed"))
    file = agents('desk = AgentConfig(name="desk", model="compat/local")')
    commands = [
        *((name, id) for name in ("show", "result", "watch", "fork") for id in (done, waiting)),
        *((name, done) for name in ("retry", "undo", "export")),
        *((name, waiting) for name in ("approve", "deny")),
        *((name, waiting, "call_1") for name in ("approve", "steer", "deliver")),
        ("answer", waiting, "call_1", "Yes."),
        ("watch", waiting, "--json"),
        ("diff", done, done),
        ("delete", done, "--yes"),
        ("undo", done, "--agent", file),
        ("start", "desk", "Go.", "--after", done),
        ("start", "desk", "Go.", "--id", done),
        ("run", "--agent", file, "Go.", "--id", waiting),
        ("chat", "desk", "--id", chat),
        ("schedule", "pause", timed),
        ("schedule", "create", "desk", "Go.", "--id", timed, "--every", "1d"),
    ]

    async def all_are_refused(*flags):
        for command in commands:
            outcome = await cli(*command, *flags, stdin=b"Hello.\n")
            assert (outcome.status, outcome.out) == (2, ""), (command, outcome)
            assert "--codec" in outcome.err and "ENDSTOP_CODEC" in outcome.err, (command, outcome)

    schedule = await team.schedule(desk, "Go.", id=timed, cron="0 0 1 1 *")
    try:
        async with Worker(team, [desk], **worker_options):
            await (await team.start(desk, "Go.", id=done)).result()
            await seen(await team.start(desk, "Pay.", id=waiting), "asked")
            await (await team.conversation(chat, desk).send("Go.")).result()
            await all_are_refused()
            with pytest.raises(CodecError):
                await client.conversation(chat, desk).send("Plain.")
            with pytest.raises(CodecError):
                await client.conversation(chat, desk).transcript()
            with pytest.raises(CodecError):
                await run_agent(desk, "Go.", id=waiting, client=client)
        with monkeypatch.context() as patch:
            patch.setenv("PAYLOAD_KEY", secrets.token_hex(32))
            await all_are_refused("--codec", CODEC)
        while timed not in (await cli("schedule", "list", "--codec", CODEC)).out:  # The list lags.
            await asyncio.sleep(0.1)
        assert "--codec" in (await cli("schedule", "list")).err
    finally:
        await schedule.delete()
    for id, sent in ((waiting, 0), (chat, 1)):
        [history] = await histories(client, id)
        assert sum(event.HasField("workflow_execution_signaled_event_attributes") for event in history.events) == sent

    assert (await cli("result", done, "--codec", CODEC)).out == "Secret.\n" and "ENDSTOP_CODEC" not in os.environ
    async with Worker(team, [desk], **worker_options):
        assert "Sent the cancel" in (await cli("cancel", waiting)).out
        assert (await team.get(waiting).result()).ending == "cancelled"


async def test_a_run_with_no_memo_or_a_plain_start_gives_no_false_result(team, client, worker_options, monkeypatch):
    monkeypatch.setenv("PAYLOAD_KEY", secrets.token_hex(32))
    monkeypatch.setenv("ENDSTOP_CODEC", CODEC)
    wrong, plain = await Client.connect(), await Client.connect(data_converter=DataConverter.default)
    id = client.task_queue
    await team.temporal.start_workflow(WORKFLOW, {"agent": "desk", "input": "Pay."}, id=id, task_queue=id)
    with pytest.raises(CodecError, match="binary/encrypted"):
        await plain.get(id).result()
    waiting, done = await plain.start(desk, "Pay."), await plain.start(desk, "Go.")
    async with Worker(team, [desk], **worker_options):
        await seen(team.get(waiting.id), "asked")
        await team.get(done.id).result()
        for reader in (plain, wrong):
            for read in (reader.get(done.id).result, reader.get(done.id).transcript, reader.get(waiting.id).pending):
                with pytest.raises(CodecError):
                    await read()


async def test_a_client_with_no_codec_stores_nothing_among_workers_that_have_one(
    cli, team, client, worker_options, tmp_path
):
    id, store = client.task_queue, tmp_path / "store"
    async with Worker(client, [desk], **worker_options):
        await (await client.start(desk, "Before the codec.", id=f"{id}-old")).result()
    await (await Client.connect()).start(desk, "Too early to know.", id=f"{id}-plain")
    plain = await Client.connect(artifacts=str(store))
    async with Worker(team, [desk], **worker_options):
        await team.get(f"{id}-plain").result()
        await (await team.start(desk, "Secret.", id=f"{id}-secret")).result()
        for start in (
            lambda: plain.start(desk, ["Secret.", File(data=samples.image(), name="scan.png")], id=id),
            lambda: plain.conversation(id, desk).send("Secret."),
            lambda: plain.schedule(desk, "Secret.", id=id, cron="0 0 1 1 *"),
            lambda: run_batch(plain, desk, ["Secret."], out=tmp_path / "out.jsonl"),
        ):
            with pytest.raises(CodecError, match=r"stored as plain text.*ENDSTOP_CODEC"):
                await start()
        with pytest.raises(RunNotFoundError):
            await team.get(id).status()
        assert not [path for path in store.rglob("*") if path.is_file()]

        async with asyncio.timeout(60):  # Listings lag behind the runs.
            while "plain_text" not in (outcome := await cli("doctor", "--json")).out:
                await asyncio.sleep(0.1)
        checks = {check["name"]: check for check in outcome.json["checks"]}
        assert (outcome.status, checks["codec"]["status"]) == (1, "broken")
        assert f"1 recent run is stored as plain text: {id}-plain (from " in checks["plain_text"]["message"]
        assert (await cli("doctor", "--codec", CODEC)).status == 0


async def test_what_a_codec_may_be(cli, client, monkeypatch):
    Path("ours.py").write_text(
        "from tests.runs.test_reads import Zip\nfrom temporalio.converter import DataConverter\nprint('Loading.')\n"
        "codec, converter, key = Zip(), DataConverter(payload_codec=Zip()), 'hunter2'\n"
        "async def later(): return codec\ndef broken(): raise KeyError('KEY')\n"
    )
    assert (await cli("doctor", "--json", "--codec", "ours:codec")).json["checks"][0]["name"] == "codec"
    for name in ("Zip", "codec", "converter", "later"):
        monkeypatch.setenv("ENDSTOP_CODEC", f"ours.py:{name}")
        assert type((await Client.connect()).temporal.data_converter.payload_codec).__name__ == "Zip"
    faults = {"ours": "MODULE:NAME", "ours:none": "nothing called", "ours:key": "gives str", "ours:broken": "KeyError"}
    for reference, fault in (faults | {"nowhere:codec": "no module", CODEC: "Set PAYLOAD_KEY"}).items():
        monkeypatch.setenv("ENDSTOP_CODEC", reference)
        with pytest.raises(ConfigError, match=fault) as raised:
            await Client.connect()
        assert "ENDSTOP_CODEC" in str(raised.value) and "hunter2" not in str(raised.value)
