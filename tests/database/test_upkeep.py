"""Retiring a key, what the commands say of the database, and the default one. Only the model is scripted."""

import asyncio
import re
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from endstop import Client, CodecError, File, Worker, server
from endstop.artifacts import Artifacts, FolderStore
from endstop.client import launcher_of, reader_of
from endstop.database import tables
from endstop.runs import reencrypting
from endstop.runs.archiving import backlog
from endstop.runs.deleting import deleter
from endstop.server.ports import free_port
from examples.encryption import AesGcmCodec
from tests.database.marks import on_sqlite
from tests.runs.test_deleting import agent, stored
from tests.support.databases import all_that_is_read, archived, eventually, new_namespace, outlive_retention, rows
from tests.support.process import ROOT
from tests.support.samples import image

OLD, NEW = "01" * 32, "02" * 32


async def test_after_reencrypting_the_old_key_is_not_needed(client, serve, cli, no_sweeps, monkeypatch):
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)

    async def with_keys(*keys):
        monkeypatch.setenv("PAYLOAD_KEY", ",".join(keys))
        return await Client.connect(task_queue="sealed")

    await serve(desk := agent())
    await (await client.start(desk, ["Plain.", File(data=image(1))], id="plain")).result()
    [plain_file] = stored()
    assert (await cli("reencrypt")).status == 2
    monkeypatch.setenv("ENDSTOP_CODEC", "examples.encryption:encrypted")
    async with Worker(old := await with_keys(OLD), [desk]):
        for id, text in {"kept": "dump", "deleted": "Go."}.items():
            await (await old.start(desk, text, id=id)).result()
        await outlive_retention(old, "kept", "deleted")
    await archived(client, "plain")
    before, keys = await all_that_is_read(old.get("kept")), stored() - {plain_file}

    with pytest.raises(CodecError):
        await (await with_keys(NEW)).get("kept").result()
    lacking = await cli("reencrypt", "--json")
    assert (lacking.status, lacking.json) == (
        1,
        {"values": 0, "artifacts": 0, "unreadable": sorted({*keys, "kept", "deleted"})},
    )

    both, loop, resealed = await with_keys(NEW, OLD), asyncio.get_running_loop(), reencrypting.Reencryption._resealed
    deletions = []

    async def deleted_meanwhile(self, run_id, sealed):
        if run_id == "deleted":
            deletions.append(await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(both.delete(run_id), loop)))
        return await resealed(self, run_id, sealed)

    async def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(reencrypting, "ROWS_AT_ONCE", 1)
        patch.setattr(reencrypting.Reencryption, "_resealed", deleted_meanwhile)
        patch.setattr(Artifacts, "reencode", interrupted)
        [place] = re.findall(r"--resume\s+(\S+)", (await cli("reencrypt")).err)
    assert (len(deletions), (await cli("reencrypt", "--resume", "nonsense")).status) == (1, 2)
    outcome = await cli("reencrypt", "--resume", place, "--json")
    assert (outcome.status, outcome.json["artifacts"], outcome.json["values"] <= 1) == (0, 2, True)

    new = await with_keys(NEW)
    assert await all_that_is_read(new.get("kept")) == before
    artifacts = launcher_of(new).artifacts()
    assert all([await artifacts.get_text(key) or await artifacts.get_file(key) for key in keys])
    assert {row.run_id for row in await rows(client, tables.executions)} == {"kept", "plain"}
    assert await launcher_of(client).artifacts().get_file(plain_file)
    with pytest.raises(CodecError):
        await (await with_keys(OLD)).get("kept").transcript()


async def test_a_file_that_is_deleted_while_it_is_reencrypted_stays_deleted(tmp_path, monkeypatch):
    artifacts, key = Artifacts(store := FolderStore(tmp_path), AesGcmCodec(b"k" * 32)), "a" * 32
    await artifacts.holds.take("run", key)
    await artifacts.put_file(key, b"secret")
    put = store.put

    async def deleted_first(*arguments):
        assert await artifacts.holds.release(["run"], key, as_maker=True) == "deleted"
        await put(*arguments)

    monkeypatch.setattr(store, "put", deleted_first)
    assert (await artifacts.reencode(key), await store.paths()) == (True, [])


def test_every_sealed_column_can_be_told_its_run():
    columns = reencrypting.sealed_columns()
    assert len(columns) >= 3 and all(reencrypting.run_id_of(column.table) is not None for column in columns)


async def test_doctor_checks_the_database_and_another_namespace_can_adopt_it(
    client, serve, cli, no_sweeps, database_url, monkeypatch, tmp_path
):
    async def doctor(url=database_url):
        monkeypatch.setenv("ENDSTOP_DATABASE_URL", url)
        outcome = await cli("doctor", "--json")
        assert "hunter2" not in outcome.out
        return outcome.status, {each["name"]: f"{each['status']}: {each['message']}" for each in outcome.json["checks"]}

    assert re.match("warning: .* is empty", (await doctor())[1]["database"])
    await serve(desk := agent())
    await (await client.start(desk, "Go.", id="recent")).result()
    await archived(client, "recent")

    async def is_listed():
        return (await client.temporal.count_workflows("ExecutionStatus = 'Completed'")).count

    await eventually(is_listed)
    status, checks = await doctor()
    assert (status, checks["database"][:2], checks["database_lag"][:2], "recent_runs" in checks) == (
        0,
        "ok",
        "ok",
        False,
    )
    status, checks = await doctor("")
    assert status == 0 and "these runs' workers do: recent." in checks["database"]
    await reader_of(Client(client.temporal, database=(other := f"sqlite:///{tmp_path}/other.db"))).database.check()
    assert "another database: recent." in (await doctor(other))[1]["recent_runs"]
    for url in (f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db", "mysql://me:hunter2@127.0.0.1/db"):
        status, checks = await doctor(url)
        assert (status, checks["database"][:6]) == (1, "broken")

    database, earlier = reader_of(client).database, datetime.now(UTC) - timedelta(hours=1)
    await database.write(partial(backlog.add, missed=[backlog.Missed(id, id, earlier) for id in ("late", "stuck")]))
    failing = tables.backlog.update().filter_by(run_id="stuck").values(tries=2, fault="It can't be replayed.")
    await database.write(lambda connection: connection.execute(failing))
    status, checks = await doctor()
    assert (status, checks["archive"]) == (
        1,
        "broken: 1 run can't be archived. stuck, tried 2 times: It can't be replayed.",
    )
    assert checks["database_lag"].startswith("warning: It lacks at least 1 run, the oldest from 3,6")

    monkeypatch.setenv("TEMPORAL_NAMESPACE", await new_namespace(client.temporal))
    assert re.match("broken: .*`endstop database adopt`", (await doctor())[1]["database"])
    assert (await cli("database", "adopt")).status == 0
    assert (await (await Client.connect()).get("recent").result()).parsed == "Done."


SCRIPT = """
import os
from endstop import AgentConfig, run_agent_sync
from endstop.testing import ScriptedModel

desk = AgentConfig(name="desk", model=ScriptedModel(lambda request: "Done.").name)
run_agent_sync(desk, "Go.", id="first")
if not (child := os.fork()):
    os._exit(run_agent_sync(desk, "Go.", id="in-child").ending != "success")
assert os.waitpid(child, 0)[1] == 0
run_agent_sync(desk, "Go.", id="last")
os._exit(0)
"""


@pytest.mark.slow
async def test_with_nothing_set_a_script_and_its_fork_leave_their_runs_beside_the_local_server(monkeypatch, tmp_path):
    (profiles := tmp_path / "temporal.toml").touch()
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(profiles))
    monkeypatch.setenv("ENDSTOP_SERVER_PORT", str(free_port()))
    monkeypatch.setenv("ENDSTOP_UI_PORT", "0")
    try:
        script = await asyncio.create_subprocess_exec(sys.executable, "-c", SCRIPT, cwd=ROOT)
        assert await script.wait() == 0
    finally:
        await server.stop_local()
    with closing(sqlite3.connect(tmp_path / "endstop-home" / "server" / "endstop.db")) as file:
        whole = file.execute("SELECT run_id FROM endstop_executions WHERE snapshot IS NOT NULL ORDER BY 1").fetchall()
        assert (whole, file.execute("PRAGMA integrity_check").fetchall()) == (
            [("first",), ("in-child",), ("last",)],
            [("ok",)],
        )


@on_sqlite
async def test_a_deleted_schedules_file_stays_until_its_last_archived_run_goes(client, serve, cli, no_sweeps):
    await serve(desk := agent())
    schedule = await client.schedule(desk, ["Go.", File(data=image(1))], id="nightly", cron="0 0 1 1 *")

    async def last_of(count):
        return (await schedule.describe()).runs[count - 1 :]

    async def gives_another_id(first):
        """A run's id has its time only to the second."""
        return f"{datetime.now(UTC):%H:%M:%S}" not in first

    for count in (1, 2):
        await schedule.trigger()
        await client.get((await eventually(partial(last_of, count)))[0]).result()
        if count == 1:
            await outlive_retention(client, *await last_of(1))
            await eventually(partial(gives_another_id, *await last_of(1)))
    earlier, later = sorted((await schedule.describe()).runs)
    await schedule.delete()
    await outlive_retention(client, later)
    assert (await cli("artifacts", "expire", "--older-than", "0s", "--json")).json == {"expired": 0}
    assert [(await client.delete(id)).files for id in (later, earlier)] == [0, 1]
