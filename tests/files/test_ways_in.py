"""A file is made fit in the same way wherever it comes in, and bytes never reach a model as escaped text."""

import base64
import io
from collections import deque
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
from pydantic import BaseModel, Field

from endstop import AgentConfig, ConfigError, File, tool
from endstop.batch import read_items
from endstop.testing import ScriptedModel, call, run_in_memory
from endstop.tools import ToolError, workspace_tools
from tests.support.provider import MODELS, say
from tests.support.runs import history_bytes
from tests.support.samples import image, mail, paragraph, pdf, word

PNG, PDF, NOISE = image(1), pdf(), bytes(range(256)) * 4
MAIL = bytes(mail("Please pay.", invoice_pdf=PDF, photo_tif=image(format="TIFF")))
TALL = image(size=(10, 4_000))


class Ticket(BaseModel):
    order: int


class Row(BaseModel):
    scan: bytes = Field(serialization_alias="Scan")
    secret: bytes = Field(default=b"hidden", exclude=True)


@dataclass
class Shot:
    data: bytes


async def result_of(*tools, calling="give", **arguments):
    model = ScriptedModel(call(calling, **arguments), "Done.")
    await run_in_memory(AgentConfig(name="clerk", model=model.name, tools=tools), "Go.")
    return model.requests[-1].messages[-1]


def returning(value):
    return tool(name="give")(lambda: value)


@pytest.mark.parametrize("api", MODELS)
async def test_texts_tiles_and_attachments_stand_where_their_file_does(api, provider):
    provider.script(say("Seen."))
    tall = File(data=TALL, name="page")
    await run_in_memory(
        AgentConfig(name="a", model=MODELS[api]), [tall, tall, "Then", File(data=MAIL, name="m"), "End"]
    )
    [request] = provider.requests
    tiles = "[file: page]" + "".join(f"\n[file: page: part {number} of 3]" for number in (1, 2, 3))
    text = "".join(request.user_texts)
    assert text.startswith(f"{tiles}\n{tiles}\nThen\n[file: m]\nFrom: Zoë") and "Please pay." in text
    assert text.endswith("[end of file: m]\n[file: m: invoice.pdf]\n[file: m: photo.tif]\nEnd")
    assert [file.media_type for file in request.files] == ["image/png"] * 6 + ["application/pdf", "image/png"]


async def test_typed_input_steering_and_the_json_contract_take_documents(client, serve, provider):
    provider.respond = lambda request: say("Seen.")
    rows = File(data=b"order,cents\n" + b"1042,999\n" * 40_000, name="rows.csv")
    run = await client.start("clerk", [{"order": 1}, File(data=TALL, name="page"), File(data=MAIL, name="m")])
    await run.steer(rows)
    await serve(AgentConfig(name="clerk", model=MODELS["chat"], input_schema=Ticket))
    assert (await run.result()).parsed == "Seen."
    text = "".join(provider.requests[0].user_texts)
    assert text.startswith('{"order":1}\n[file: page]\n[file: page: part 1') and text.count("1042,999") == 40_000
    assert (len(provider.requests[0].files), await history_bytes(client, run.id) < 50_000) == (5, True)

    inline = {"file": f"data:;base64,{base64.b64encode(MAIL).decode()}", "name": "m"}
    input, id = {"agent": "clerk", "input": [{"order": 2}, inline]}, f"{client.task_queue}-json"
    await client.temporal.start_workflow("AgentRun", input, id=id, task_queue=client.task_queue)
    await client.get(id).result()
    assert ("Please pay." in provider.requests[1].user_texts[0], len(provider.requests[1].files)) == (True, 2)


@pytest.mark.parametrize("value", [{"scan": PNG}, {"scan": File(data=PNG)}])
async def test_a_file_within_a_typed_input_is_refused_and_not_lost(value):
    with pytest.raises(ConfigError, match="beside the object"):
        await run_in_memory(AgentConfig(name="a", model=ScriptedModel("Seen.").name, input_schema=Row), value)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: data,
        memoryview,
        io.BytesIO,
        lambda data: io.BufferedReader(io.BytesIO(data)),
        lambda data: {"rows": [Row(scan=data)]},
        Shot,
        lambda data: {data},
        lambda data: deque([MappingProxyType({"a": bytearray(data)})]),
        lambda data: {"rows": iter([data])},
    ],
)
async def test_bytes_anywhere_in_a_result_become_a_file_text_or_a_note(wrap):
    assert len((await result_of(returning(wrap(TALL)))).files) == 3
    for data, expected in [
        (NOISE, "[binary data, not shown: 1,024 bytes]"),
        (word(paragraph("Net 14.")), "Net 14."),
        ("Grüße".encode("utf-16") + " aus Köln, und bis bald".encode("utf-16-le"), "Grüße aus Köln"),
        (bytes(range(200, 216)), "0xc8c9"),
    ]:
        text = (await result_of(returning(wrap(data)))).text
        assert (expected in text, "\\x" in text, "hidden" in text) == (True, False, False)


async def test_bytes_in_a_repr_or_an_error_are_left_out():
    def give() -> str:
        raise ToolError(f"The server answered {NOISE!r}.")

    assert (await result_of(tool(give))).content == "The server answered [binary data]."
    assert (await result_of(returning(SimpleNamespace(data=NOISE)))).content == '"namespace(data=[binary data])"'


async def test_a_long_document_from_a_tool_is_paged_like_any_result():
    result = await result_of(returning(File(data=bytes(mail("Line.\n" * 20_000, a_png=PNG)))))
    assert (result.artifact is not None, len(result.content) < 32_000, len(result.files)) == (True, True, 1)


async def test_read_file_opens_documents_and_pictures(tmp_path):
    files = {"a.docx": word(paragraph("One") + paragraph("Two"), PNG), "b.tif": image(format="TIFF"), "c.eml": MAIL}
    for name, data in (files | {"d.pdf": pdf(password="x")}).items():
        (tmp_path / name).write_bytes(data)

    async def read(path, **more):
        result = await result_of(*workspace_tools(tmp_path), calling="read_file", path=path, **more)
        return result.content, [file.media_type for file in result.files]

    assert await read("a.docx") == (
        "1: One\n2: \n3: Two\n4: \n5: [picture 1]\n[file: a.docx: picture 1]",
        ["image/png"],
    )
    assert await read("a.docx", line=5) == ("5: [picture 1]", [])
    assert await read("b.tif") == ("[file: b.tif]", ["image/png"])
    assert (await read("c.eml"))[1] == ["application/pdf", "image/png"]
    assert "needs a password" in (await read("d.pdf"))[0]


def test_a_folder_passes_over_lock_files_and_secrets(tmp_path):
    (folder := tmp_path / "inbox").mkdir()
    for name in ("a.docx", "~$a.docx", "server.pem", "credentials.json"):
        (folder / name).write_text("x")
    assert [item.id for item in read_items(folder)] == ["a.docx"]
