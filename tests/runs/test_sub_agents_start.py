"""A sub-agent can be used as soon as its parent tells of it, though Temporal starts it later. The model is scripted."""

import asyncio

import pytest

from endstop import Client, RunNotFoundError
from endstop.server import LocalServer, local
from tests.api import agents
from tests.support.runs import seen

pytestmark = pytest.mark.slow


@pytest.fixture
async def client(tmp_path, monkeypatch):
    """Its server looks for work, such as a child to start, only once a second, as if it were far behind."""
    monkeypatch.setitem(local.DYNAMIC_CONFIG, "history.transferProcessorMaxPollRPS", "1")
    await (server := LocalServer(tmp_path / "server", ui_port=0)).start()
    yield await Client.connect(server.address)
    await server.kill()


async def test_a_sub_agent_is_followed_read_and_steered_at_once(client, serve):
    await serve(agents.desk())
    parent = await client.start("desk", "delegate")
    child = client.get((await seen(parent, "sub_agent_started")).run_id)
    asked, status, _ = await asyncio.gather(seen(child, "asked"), child.status(), child.steer("Be brief."))
    assert (asked.pending.tool, status.agent) == ("refund", "clerk")

    for id in (f"{parent.id}/call_2", "no-such-run/call_1"):
        with pytest.raises(RunNotFoundError, match=id):
            await client.get(id).status()
