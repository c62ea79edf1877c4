"""What a deletion leaves in the local server's files. Only the model is scripted."""

import pytest

from endstop import AgentConfig, Client, Worker
from endstop.server import running_local, stop_local
from endstop.testing import ScriptedModel

pytestmark = pytest.mark.slow


async def test_a_stopped_local_server_has_no_text_of_a_deleted_run(monkeypatch):
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    monkeypatch.setenv("ENDSTOP_UI_PORT", "0")
    desk = AgentConfig(name="desk", model=ScriptedModel(lambda _: "Done.").name)
    try:
        client = await Client.connect()
        folder = running_local().folder
        async with Worker(client, [desk]):
            for word in ("secretword", "keptword"):
                await (await client.start(desk, f"{word} " * 2_000, id=word[0], labels={"customer": word})).result()
            deletion = await client.delete("s")
    finally:
        await stop_local()
    assert any("endstop server stop" in sentence for sentence in deletion.remains)
    held = b"".join(file.read_bytes() for file in folder.iterdir() if file.is_file())
    assert (held.count(b"secretword"), b"keptword" in held) == (0, True)
