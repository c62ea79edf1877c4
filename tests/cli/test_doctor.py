import os
from pathlib import Path

import pytest
from temporalio.api.workflowservice.v1 import GetClusterInfoResponse
from temporalio.service import WorkflowService

from endstop.artifacts import open_store
from endstop.server.ports import free_port
from tests.support.provider import KEY


def statuses(outcome):
    return {check["name"]: check["status"] for check in outcome.json["checks"]}


async def test_a_sound_set_up_passes_and_no_key_is_shown(cli, client, provider):
    outcome = await cli("doctor", "--json")
    assert outcome.status == 0 and "ANTHROPIC_API_KEY" in outcome.out and KEY not in outcome.out
    assert statuses(outcome) == {
        "server": "ok",
        "database": "warning",
        "workers": "warning",
        "search_attributes": "ok",
        "keys": "ok",
        "artifacts": "ok",
    }
    assert not provider.requests


async def test_a_missing_key_and_an_unusable_store_are_broken(cli, client, provider, agents, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    file = agents("desk = AgentConfig(name='desk', model='claude-sonnet-5-5')")
    monkeypatch.setenv("ENDSTOP_ARTIFACTS", file)
    outcome = await cli("doctor", file, "--json")
    assert outcome.status == 1 and "Set ANTHROPIC_API_KEY" in outcome.out
    assert statuses(outcome)["model"] == statuses(outcome)["artifacts"] == "broken"


async def test_the_stream_is_checked_if_it_is_set(cli, valkey, provider, monkeypatch):
    assert statuses(await cli("doctor", "--json"))["stream"] == "ok"
    await valkey.kill()
    monkeypatch.setenv("ENDSTOP_STREAM_URL", valkey.url.replace("//", "//:hunter2@"))
    outcome = await cli("doctor", "--json")
    assert (outcome.status, statuses(outcome)["stream"], "hunter2" in outcome.out) == (1, "broken", False)


async def test_an_unreachable_server_exits_with_3_after_the_other_checks(cli, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{free_port()}")
    outcome = await cli("doctor")
    assert outcome.status == 3 and "✗ server" in outcome.out and "✓ artifacts" in outcome.out


async def test_only_old_artifacts_expire(cli):
    old, new = "a" * 32, "b" * 32
    for key in (old, new):
        await open_store("store").put(key, b"text")
    os.utime(Path("store", old), (0, 0))
    outcome = await cli("artifacts", "expire", "--older-than", "30d", "--artifacts", "store", "--json")
    assert outcome.json == {"expired": 1} and [file.name for file in Path("store").iterdir()] == [new]


@pytest.mark.parametrize(("shards", "status"), [(4, "warning"), (128, "ok")])
async def test_a_real_database_with_few_shards_is_warned_of(cli, client, provider, monkeypatch, shards, status):
    """The server's answer is scripted, since a development server always has one shard on SQLite."""

    async def cluster(*_):
        return GetClusterInfoResponse(persistence_store="postgres12", history_shard_count=shards)

    monkeypatch.setattr(WorkflowService, "get_cluster_info", cluster)
    outcome = await cli("doctor", "--json")
    assert (outcome.status, statuses(outcome)["shards"], f"{shards} history shards" in outcome.out) == (0, status, True)
