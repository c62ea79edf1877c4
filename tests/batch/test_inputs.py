"""Batches of objects, of files and of folders."""

import json
import os
import weakref
from uuid import uuid4

import pytest
from PIL import Image
from pydantic import BaseModel, Field

from endstop import AgentConfig, ConfigError, File, ToolResult, tool
from endstop.batch import Item, identity, parts, read_items, run_batch
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call


class Ticket(BaseModel):
    count: int
    key: str = Field(default_factory=lambda: uuid4().hex)


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "scans").mkdir()
    for name in ("b.pdf", "a.png", "c.JPG"):
        Image.new("RGB", (8, 8)).save(folder / name)
    return folder


def rows(out):
    return {row["id"]: row for row in map(json.loads, out.read_text().splitlines())}


def test_a_text_item_has_the_run_id_that_the_first_release_gave_it():
    assert identity.of_run("b", Item(id="1", input="é", context={"b": 1, "a": 2})) == "b-c5bc85a3fe620092"


async def test_objects_and_files_are_items_and_resume_though_a_default_is_generated(client, scans, tmp_path):
    model, out = ScriptedModel(lambda request: request.messages[0].text), tmp_path / "out.jsonl"
    agent = AgentConfig(name="desk", model=model.name, input_schema=Ticket)
    with pytest.raises(ConfigError, match=r"item 2: .*\ncount: Field required"):
        await run_batch(client, agent, [{"count": 1}, {}], out=out, own_worker=True)

    items = [Ticket(count=1, key="k"), {"count": "2"}, [{"count": 3}, File(scans / "a.png"), scans / "b.pdf"]]
    for _ in range(2):
        assert (await run_batch(client, agent, items, out=out, own_worker=True)).endings == {"success": 3}
    assert len(model.requests) == 3
    assert rows(out)["1"]["input"] == json.loads(rows(out)["1"]["parsed"]) == {"count": 1, "key": "k"}
    assert rows(out)["3"]["input"] == [{"count": 3}, {"file": "a.png"}, {"file": str(scans / "b.pdf")}]
    assert rows(out)["3"]["parsed"].endswith("[file: a.png]\n[file: b.pdf]")


async def test_an_object_that_a_named_agent_refuses_gets_its_row(client, serve, tmp_path):
    await serve(AgentConfig(name="desk", model=ScriptedModel(lambda _: "Done.").name, input_schema=Ticket))
    receipt = await run_batch(client, "desk", [{"count": 1}, {"count": "x"}], out=tmp_path / "out.jsonl")
    assert receipt.endings == {"success": 1, "invalid_config": 1}


@pytest.mark.parametrize("by_name", [False, True])
async def test_a_typed_run_goes_on_after_an_outage_without_redoing_its_tools(client, serve, tmp_path, by_name):
    charges, faults = [], [ModelError("permanent", "No credit.", status=402)]

    @tool
    def charge() -> str:
        charges.append(1)
        return "Charged."

    def answer(request):
        if not any(isinstance(message, ToolResult) for message in request.messages):
            return call("charge")
        return faults.pop() if faults else "Done."

    await serve(
        agent := AgentConfig(name="till", model=ScriptedModel(answer).name, tools=[charge], input_schema=Ticket)
    )
    items, out = [{"count": 1}, {"count": 2}], tmp_path / "out.jsonl"
    receipt = await run_batch(client, "till" if by_name else agent, items, out=out, concurrency=1)
    assert receipt.endings == {"success": 2} and len(charges) == 2


async def test_a_folder_resumes_and_names_what_it_cannot_use(client, serve, scans, monkeypatch):
    await serve(AgentConfig(name="eye", model=(model := ScriptedModel(lambda _: "Seen.")).name))
    for name, data in {".DS_Store": b"x", "Thumbs.db": b"x", "notes.txt": bytes(100), "cut.png": b""}.items():
        (scans / name).write_bytes(data)
    (scans / "old").mkdir()
    os.mkfifo(scans / "pipe")
    alive, most, read = weakref.WeakSet(), [], parts._read

    def counted(path):
        alive.add(file := read(path))
        most.append(len(alive))
        return file

    monkeypatch.setattr(parts, "_read", counted)
    out = scans / "out.jsonl"
    receipt = await run_batch(client, "eye", read_items(scans), out=out)
    assert sorted(rows(out)) == ["a.png", "b.pdf", "c.JPG"] and receipt.unfinished == 0
    assert list(receipt.skipped) == ["cut.png", "notes.txt", "old", "pipe"] and max(most) <= 2

    Image.new("RGB", (9, 9)).save(scans / "cut.png")
    receipt = await run_batch(client, "eye", read_items(scans), out=out)
    assert len(model.requests) == 4 and list(receipt.skipped) == ["notes.txt", "old", "pipe"]

    Image.new("RGB", (9, 9)).save(scans / "a.png")
    with pytest.raises(ConfigError, match=r"another input or context than the id 'a\.png'"):
        await run_batch(client, "eye", read_items(scans), out=out)
    out.write_text("".join(json.dumps(row) + "\n" for id, row in rows(out).items() if id != "a.png"))
    await run_batch(client, "eye", read_items(scans), out=out)
    assert [file.side for file in model.requests[4].messages[0].files] == [9]
