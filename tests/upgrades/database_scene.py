"""A day in a small service, which leaves a row in every table. Only the code of the newest release ever plays it."""

import asyncio
import json
import lzma
import os
import socket
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from unittest import mock

from endstop import Quota, Webhook, Worker
from endstop.activities.model_calls import admission
from endstop.database import ledger, notification_tables, quota_tables, tables
from endstop.runs.archiving import archiver, sweeps
from endstop.server import LocalServer
from tests.support.databases import archived, eventually, new_namespace, rows
from tests.support.process import ROOT
from tests.support.provider import Provider, hang, http_error, refusal, say
from tests.support.receiver import SECRET, receiving
from tests.support.release import RELEASES
from tests.support.runs import has_heartbeat, histories
from tests.upgrades import kept_database as kept
from tests.upgrades.agents_of_0_3 import PRICES, guide, lead
from tests.upgrades.feature_agents import front
from tests.upgrades.features import BOOK, DONE, REFUND, TO_BILLING, approve
from tests.upgrades.features_of_0_3 import FETCH, LOOK, READ, SEARCH, costly

AGENTS = [lead, guide, front.with_(prices=PRICES)]
OPTIONS = {"heartbeat_interval": 0.2, "heartbeat_timeout": 30, "drain_timeout": 0.1, "max_history_events": 40}
ACME, GLOBEX = {"tenant": "acme", "plan": "gold"}, {"tenant": "globex"}
TURNS = [("chat", "m1"), ("chat", "m2")]


async def leave_ended_runs(client, provider):
    provider.script(
        BOOK.with_(thinking="Hm."), READ, LOOK, DONE, FETCH, say("Booked, 水壶 and all."), say("Rehearsed.")
    )
    order = await client.start("lead", "Book the attic.", id="order", labels=ACME, context={"guest": 7})
    assert (await order.result()).ending == "success" and len(await histories(client, order.id)) > 1
    await (await order.fork(step=4, id="rehearsal")).result()
    await order.undo()

    provider.script(LOOK, http_error(401), say("At six.", searches=(SEARCH,)), DONE)
    for agent, id, labels in (("lead", "failed", {}), ("guide", "search", GLOBEX), ("lead", "erased", GLOBEX)):
        await (await client.start(agent, "Go.", id=id, labels=labels)).result()
    await archived(client, "order", "order/call_2", "order/undo", "rehearsal", "failed", "search", "erased")
    await client.delete("erased")


async def leave_conversations(client, provider):
    provider.script(REFUND, TO_BILLING, DONE, refusal(), DONE)
    chat = client.conversation("chat", "front", labels=ACME)
    await approve(await chat.send("Refund it.", id="m1"))
    await (await chat.send("And more.", id="m2")).result()
    await chat.close()
    await client.get("chat").result()
    await (await client.conversation("open-chat", "front").send("Hello.", id="m1")).result()
    await archived(client, "chat")


async def leave_a_request_unsent(client):
    is_taken = []

    async def stuck(*_):
        is_taken.append(True)
        await asyncio.Future()

    async def is_stuck():
        return is_taken and await has_heartbeat(client, run)

    with mock.patch.object(admission, "endpoint_of", stuck):
        run = await client.start("lead", "Go.", id="unsent")
        await eventually(is_stuck)
        await client.temporal.get_workflow_handle(run.id).terminate()
        await eventually(partial(rows, client, ledger.never_sent))
    await archived(client, run.id)


async def leave_runs_of_other_teams(client, provider, folder):
    """One is billed in another database, and one has a key that our workers lack."""
    provider.script(DONE)
    other = await kept.connect(f"sqlite:///{folder / 'other.db'}", task_queue="other")
    async with Worker(other, [lead], **OPTIONS):
        await (await other.start("lead", "Go.", id="elsewhere", labels=GLOBEX)).result()
    await (await kept.connect(client.database, key=b"2", task_queue="secret")).start("lead", "Go.", id="secret")
    await client.temporal.get_workflow_handle("secret").terminate()


async def leave_runs_under_quotas(client, provider):
    """One waits for money, one is in a model call, and one waits for its turn."""
    provider.script(costly(LOOK), hang("So far"))
    await client.start("lead", "Go.", id="spent", labels=GLOBEX)
    await eventually(partial(rows, client, quota_tables.waiters))
    await client.start("lead", "Go.", id="calling", labels=ACME)
    await provider.until(requests=len(provider.requests) + len(provider.steps))
    await client.start("lead", "Go.", id="queued", labels=ACME)


async def copy_when_full(client, path):
    async def is_settled():
        waiting = await rows(client, notification_tables.notifications)
        backlog = await rows(client, tables.backlog)
        is_told = all(row.fault or not row.due_at for row in waiting)
        return is_told and {row.run_id for row in backlog if row.fault} == {row.run_id for row in backlog} == {"secret"}

    async def is_full():
        if not await is_settled():
            return False
        path.unlink(missing_ok=True)
        with closing(sqlite3.connect(client.database.removeprefix("sqlite:///"))) as live:
            live.execute("VACUUM INTO ?", [str(path)])
        with closing(sqlite3.connect(path)) as copy:
            empty[:] = [name for name in tables.METADATA.tables if not copy.execute(f"SELECT 1 FROM {name}").fetchone()]
        return not empty

    empty = []
    try:
        await eventually(is_full)
    except TimeoutError:
        raise AssertionError(f"The database never settled, or the scene leaves nothing in {empty}.") from None


def heard(notification): ...


async def play(folder, provider):
    """Return the database's bytes, and what is read of them where Temporal has none of its runs."""
    client, path = await kept.connect(f"sqlite:///{folder / 'live.db'}"), folder / "copy.db"
    await client.set_quota(Quota("monthly", per="tenant", usd=3, period="month", when_spent="wait"))
    await client.set_quota(Quota("pace", labels={"plan": "gold"}, max_concurrent_calls=1, tokens_per_minute=900_000))
    async with receiving(lambda earlier: 503) as down:
        notify = [Webhook(down.url, secret=SECRET, name="down"), heard]
        async with Worker(client, AGENTS, notify=notify, **OPTIONS):
            await leave_runs_of_other_teams(client, provider, folder)
            await leave_ended_runs(client, provider)
            await leave_conversations(client, provider)
            await leave_a_request_unsent(client)
            await leave_runs_under_quotas(client, provider)
            await copy_when_full(client, path)
            left_at, data = datetime.now(UTC).isoformat(), path.read_bytes()
    assert not provider.steps and not provider.rejections, provider.rejections
    kept.give_to(path, namespace := await new_namespace(client.temporal))
    return data, await kept.read(await kept.connect(f"sqlite:///{path}", namespace=namespace), left_at, TURNS)


async def record(folder):
    await (server := LocalServer(folder, ui_port=0)).start()
    try:
        with (
            Provider() as provider,
            mock.patch.object(socket, "gethostname", lambda: "recorder"),
            mock.patch.object(archiver, "LOOK_EVERY", 0.3),
            mock.patch.dict(sweeps.SWEEPS, {sweeps.CLOSED: sweeps.Sweep(every=1, delay=2)}),
        ):
            os.environ.update(provider.env, TEST_FOLDER=str(folder), ENDSTOP_ARTIFACTS=str(folder / "artifacts"))
            os.environ.update(TEMPORAL_ADDRESS=server.address, ENDSTOP_HOME=str(folder / "home"))
            async with asyncio.timeout(240):
                return await play(folder, provider)
    finally:
        await server.kill()


def main(version):
    if (target := kept.FOLDER / version).exists():
        raise SystemExit(f"{target} exists, and is never made again.")
    difference = ["git", "diff", "--quiet", RELEASES[version].commit, "--", "endstop"]
    if subprocess.run(difference, cwd=ROOT, check=False).returncode:
        raise SystemExit(f"The code in endstop/ is not that of release {version}.")
    with tempfile.TemporaryDirectory() as scratch:
        data, read = asyncio.run(record(Path(scratch)))
    migrations = json.dumps(kept.migrations(), indent=1) + "\n"
    contents = lzma.compress(data), lzma.compress(json.dumps(read).encode()), migrations.encode()
    target.mkdir(parents=True)
    for name, content in zip(kept.FILES, contents, strict=True):
        (target / name).write_bytes(content)
