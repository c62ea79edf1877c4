"""Runs that a release really left on a server are taken in. Only the model is scripted."""

import os
from pathlib import Path

import pytest
import sqlalchemy as sql

from endstop.artifacts import KEY
from endstop.database import tables
from endstop.runs.deleting import deleter
from tests.database.marks import on_sqlite
from tests.support.databases import all_that_is_read, eventually, outlive_retention, rows, without_database
from tests.support.release import RELEASES
from tests.support.runs import histories
from tests.upgrades import feature_user, release_agents
from tests.upgrades import release_user as user
from tests.upgrades.fields import within
from tests.upgrades.release_runs import ANSWER, HISTORY_BYTES, RUNS, ScriptedReplies

ENDED = ["continued_inline", "sub_agent"]
WAITING = "artifact"


@on_sqlite
@pytest.mark.parametrize("version", RELEASES)
async def test_a_releases_runs_read_the_same_after_their_histories_have_gone(
    version,
    in_release,
    spawn,
    serve,
    client,
    provider,
    quick_sweeps,
    cli,
    monkeypatch,
):
    provider.respond = ScriptedReplies({name: RUNS[name].script for name in (*ENDED, WAITING)})
    options = {"heartbeat_timeout": 30, "max_history_bytes": HISTORY_BYTES}
    old_worker = await spawn(release_agents.__name__, release=version, **options)
    ids = await in_release(user.start_all, [*ENDED, WAITING])
    replies, chats = provider.respond, ["chat"] if RELEASES[version].loop >= 2 else []
    for id in chats:
        provider.respond = lambda request: ANSWER
        await in_release(feature_user.leave_two_turns, id)
    provider.respond = replies
    await old_worker.kill()
    then = await in_release(user.read_all, ids)

    await serve(release_agents.desk)
    waiting = client.get(ids[WAITING])
    so_far = sql.select(tables.executions.c.through).where(tables.executions.c.run_id == waiting.id)
    assert await eventually(lambda: rows(client, so_far)) == [(len(then[WAITING]["events"]),)]
    await waiting.approve(then[WAITING]["pending"][0]["id"])
    assert (await waiting.result()).parsed == 7
    for id in chats:
        await client.conversation(id, "helper").close()
        await client.get(id).result()

    everything = [*ids.values(), f"{ids['sub_agent']}/call_1", *chats]
    assert len(await histories(client, ids["continued_inline"])) > 1

    async def read_by(client):
        turns = [client.conversation(id, "helper").turn(message) for id in chats for message in ("m1", "m2")]
        return [await all_that_is_read(run) for run in (*map(client.get, everything), *turns)]

    before = await read_by(without_database(client))
    await outlive_retention(client, *everything)
    assert await read_by(client) == before
    for name in ENDED:
        assert within(then[name], await user.read(ids[name])) == then[name], name

    # The first release wrote no mark that says whose a large result is.
    [artifact] = [file for file in Path(os.environ["ENDSTOP_ARTIFACTS"]).iterdir() if KEY.fullmatch(file.name)]
    assert (await cli("artifacts", "expire", "--older-than", "0s", "--json")).json == {"expired": 0}
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)
    assert ((await client.delete(ids["artifact"])).files, artifact.exists()) == (1, False)
