"""Each request keeps to the limits of its own model and client, and gives up as little as it can."""

import io
from types import SimpleNamespace

import anthropic
import pytest
from PIL import Image

from endstop import AgentConfig, File, FileRef
from endstop.activities.resources.file_plans import end_of_stale_turns, plan
from endstop.models import FileLimits, MessagesAdapter, register_adapter, routing
from endstop.models.attachments import ANTHROPIC, BEDROCK, GEMINI, OPENAI, VERTEX, limits_of
from endstop.records.messages import Native, Turn, UserMessage
from endstop.testing import ScriptedModel, conversation_in_memory, run_in_memory
from tests.support.provider import MODELS, say
from tests.support.samples import image, pdf

MB = 1_000_000


def message(*sizes, kind="application/pdf"):
    side = 0 if kind == "application/pdf" else 3_000
    files = [FileRef(id=f"{size:032}", name="a", media_type=kind, size=size, tokens=1, side=side) for size in sizes]
    return UserMessage(text="", files=files)


def sides(request):
    return [max(Image.open(io.BytesIO(file.data)).size) for file in request.files]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda url: anthropic.AsyncAnthropic(base_url=url, api_key="x"), ANTHROPIC),
        (lambda url: anthropic.AsyncAnthropicBedrock(base_url=url, aws_region="r", api_key="x"), BEDROCK),
        (lambda url: anthropic.AsyncAnthropicBedrockMantle(base_url=url, aws_region="r", api_key="x"), BEDROCK),
        (
            lambda url: anthropic.AsyncAnthropicVertex(base_url=url, region="r", project_id="p", access_token="x"),
            VERTEX,
        ),
    ],
)
def test_limits_follow_the_client(make, expected, provider):
    assert limits_of(MessagesAdapter(make(provider.url)), "claude-sonnet-5-5") == expected


def test_limits_follow_the_model_unless_a_user_has_set_them():
    chat, own = SimpleNamespace(file_limits=OPENAI), SimpleNamespace(file_limits=FileLimits(most_pages=3))
    assert [limits_of(chat, name) for name in ("gpt-6-luna", "google/gemini-3-pro")] == [OPENAI, GEMINI]
    names = ["claude-haiku-4-5", "anthropic/claude-opus-4.6", "claude-sonnet-4-20250514", "claude-sonnet-5-5"]
    assert [limits_of(chat, name).most_pages for name in names] == [100, 600, 100, 600]
    assert limits_of(own, "gemini-3-pro") is own.file_limits


async def test_a_tenants_bedrock_client_gets_a_smaller_picture_and_no_pdf_that_it_would_refuse(provider, monkeypatch):
    monkeypatch.setattr(routing, "routes", dict(routing.routes))
    client = anthropic.AsyncAnthropicBedrockMantle(base_url=provider.url, aws_region="r", api_key="x")
    register_adapter("aws", MessagesAdapter(lambda context: client))
    provider.respond = lambda request: say("Seen.")
    clerk = AgentConfig(name="clerk", model="aws/claude-sonnet-5-5")
    assert (await run_in_memory(clerk, File(data=image(size=(1_200, 1_100), noise=True)))).parsed == "Seen."
    assert (len(provider.requests[0].files[0].data) <= 3_750_000, sides(provider.requests[0])) == (True, [1_200])
    large = File(data=pdf(ballast=15 * MB), name="large.pdf")
    assert "'large.pdf' can't be sent" in (await run_in_memory(clerk, large)).error.message
    assert (await run_in_memory(clerk.with_(fallbacks=[MODELS["messages"]]), large)).parsed == "Seen."
    assert len(provider.requests) == 2


async def test_gemini_gets_a_pdf_and_a_gif_in_forms_that_it_takes(provider, monkeypatch):
    monkeypatch.setenv("ENDSTOP_GEMINI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("GEMINI_API_KEY", "x")
    provider.script(say("Seen."))
    files = [File(data=pdf()), File(data=image(format="GIF"))]
    assert (await run_in_memory(AgentConfig(name="clerk", model="gemini-2.5-flash"), files)).parsed == "Seen."
    assert [file.media_type for file in provider.requests[0].files] == ["application/pdf", "image/png"]


async def test_over_twenty_pictures_are_all_sent_at_the_size_that_each_model_takes(provider):
    provider.respond = lambda request: say("Seen.")
    files = [File(data=image(shade, size=(2_001, 2))) for shade in range(21)]
    for api in ("messages", "chat"):
        result = await run_in_memory(AgentConfig(name="clerk", model=MODELS[api]), files)
        assert (result.parsed, list(result.warnings)) == ("Seen.", [])
    assert list(map(sides, provider.requests)) == [[2_000] * 21, [2_001] * 21]


async def test_the_oldest_files_are_left_out_by_name_only_while_the_limits_need_it(monkeypatch):
    model = ScriptedModel(lambda request: "Seen.")
    route = routing.resolve(model.name)[0]
    monkeypatch.setattr(route, "file_limits", FileLimits(most_pages=4))
    async with conversation_in_memory(AgentConfig(name="clerk", model=model.name)) as chat:
        files = [File(data=pdf(2, ballast=size), name=f"{size}.pdf") for size in (1, 2, 3)]
        results = [await (await chat.send(file)).result() for file in files]
        monkeypatch.setattr(route, "file_limits", FileLimits())
        await (await chat.send("And now?")).result()
    names = [[file.name[0] for each in sent.messages for file in getattr(each, "files", ())] for sent in model.requests]
    assert list(map("".join, names)) == ["1", "12", "23", "123"]
    assert (list(results[1].warnings), "wasn't shown the file '1.pdf'" in results[2].warnings[0]) == ([], True)


def test_pictures_shrink_before_any_file_goes_and_a_file_goes_only_if_that_helps():
    photos = plan([message(3 * MB, kind="image/jpeg")] * 10, BEDROCK)
    assert (photos.left_out, {form.sent.size for form in photos.taken.values()}) == ({}, {MB})
    assert not plan([message(*[3 * MB] * 100, kind="image/jpeg")], BEDROCK).left_out
    assert list(plan([message(size) for size in (9, 8 * MB, 7 * MB, 6 * MB)], BEDROCK).left_out) == [(1, 0)]


def test_turns_that_were_signed_over_other_files_are_stale():
    turn = Turn(text="Seen.", native=Native(api="messages", model="claude"))
    messages = [message(8 * MB), turn, message(7 * MB), turn, message(1), turn, message()]
    ends = [end_of_stale_turns(messages[:end], BEDROCK, plan(messages[:end], BEDROCK)) for end in (1, 3, 5, 7)]
    assert ends == [0, 2, 2, 2]
