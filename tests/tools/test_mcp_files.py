"""Images and PDFs in an MCP tool's result."""

import asyncio
import base64
import io

import pytest
from PIL import Image

from endstop import AgentConfig, testing
from endstop.tools import MCPServer
from tests.support.calls import call
from tests.support.mcp_server import COMMAND
from tests.support.samples import paragraph, word

pytestmark = pytest.mark.slow

SECRET = "s3cr3t/0123456789"


def picture(format):
    Image.new("RGB", (4, 4), "red").save(buffer := io.BytesIO(), format)
    return base64.b64encode(buffer.getvalue()).decode()


PNG, PDF = picture("PNG"), picture("PDF")


def text(words):
    return {"type": "text", "text": words}


def image(data=PNG, kind="image/png"):
    return {"type": "image", "data": data, "mimeType": kind}


def blob(uri, data=PDF, kind="application/pdf"):
    return {"type": "resource", "resource": {"uri": uri, "blob": data, "mimeType": kind}}


@pytest.fixture(scope="module")
def server():
    server = MCPServer("demo", command=COMMAND, env={"API_TOKEN": SECRET}, only=["give"])
    yield server
    asyncio.run(server.close())


async def given(server, *blocks):
    [give] = await server.tools()
    return await call(give, blocks=list(blocks))


async def test_files_reach_the_model_in_their_places(server):
    blocks = [text("Before."), image(), text("Between."), blob("file:///docs/Q3%20report.pdf"), text("After.")]
    model = testing.ScriptedModel(testing.call("demo__give", blocks=blocks), "Done.")
    await testing.run_in_memory(AgentConfig(name="agent", model=model.name, tools=[server]), "Go.")
    request = model.requests[-1]
    result = request.messages[-1]
    assert [file.media_type for file in result.files] == ["image/png", "application/pdf"]
    assert result.content.splitlines() == [
        "Before.",
        f"[file: {result.files[0].name}]",
        "Between.",
        "[resource file:///docs/Q3%20report.pdf]",
        "[file: Q3 report.pdf]",
        "After.",
    ]
    assert [request.files[file.id] for file in result.files] == [PNG, PDF]


@pytest.mark.parametrize(
    "block",
    [
        blob("file:///a", PNG, None),
        blob("file:///a", PNG, "application/octet-stream"),
        image(kind="IMAGE/JPEG; q=1"),
        image(kind=""),
        image(f"{PNG[:8]}\n{PNG[8:].rstrip('=')}"),
    ],
)
async def test_a_loosely_labelled_or_encoded_image_is_shown(server, block):
    assert [file.data for file in (await given(server, block)).files] == [base64.b64decode(PNG)]


@pytest.mark.parametrize(
    ("block", "note"),
    [
        (image() | {"type": "audio", "mimeType": "audio/wav"}, "[audio, not shown: audio/wav, "),
        (image("PHN2Zy8+", "image/svg+xml"), "[image, not shown: image/svg+xml, 6 bytes]"),
        (blob("file:///a.zip", kind="application/zip"), "a.zip, not shown: application/zip"),
        (image("not base64 é!"), "isn't valid Base64"),
        (image(""), "is empty"),
        (image(PNG[:60]), "corrupt or cut short"),
        (image("QUJD" * 400), "1200 bytes] It is over the limit"),
    ],
)
async def test_what_cannot_be_shown_is_noted_and_spares_the_rest(server, monkeypatch, block, note):
    monkeypatch.setattr("endstop.tools.mcp.content.FILE_LIMIT", 1_000)
    content = await given(server, block, image())
    first, second = content.text.splitlines()
    assert "not shown" in first
    assert note in first
    assert [second] == [str(file) for file in content.files]


async def test_a_document_is_read_without_the_servers_secrets_and_any_picture_is_shown(server):
    document = base64.b64encode(word(paragraph(f"The token is {SECRET}."))).decode()
    content = await given(
        server, blob("file:///a.docx", document, "application/msword"), image(picture("TIFF"), "image/tiff")
    )
    assert ("The token is [redacted]." in content.text, len(content.files)) == (True, 1)


async def test_secrets_are_taken_out_of_text_and_names(server):
    names = [f"file:///{SECRET}.pdf", f"file:///{SECRET.replace('/', '%2F')}.pdf"]
    content = await given(server, text(SECRET), *map(blob, names), blob(names[0], "QUI="))
    assert [file.name for file in content.files] == ["[redacted].pdf"] * 2
    assert "0123456789" not in content.text
