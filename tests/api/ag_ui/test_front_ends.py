"""CopilotKit and assistant-ui, by their own packages. The model is the scripted provider on loopback."""

import pytest

from endstop import AgentConfig, ask_user, tool
from endstop.api.ag_ui import mirror, stream
from tests.api.ag_ui.chats import guides_agent, upload
from tests.api.harness import TOKEN
from tests.support.provider import MODELS, call, calls, hang, http_error, say
from tests.support.samples import image

pytestmark = pytest.mark.slow

PHOTO = upload("photo.png", image(), "image/png")
YES, NO = {"approved": True}, {"approved": False, "reason": "Too old."}


@pytest.fixture
async def refunded(serve, monkeypatch):
    """Serves the agent, and gives the amounts that it has refunded."""
    monkeypatch.setattr(stream, "GATHER", 600)  # However busy the machine, a round's calls ask together.
    amounts = []

    @tool(approval=True)
    async def refund(cents: int) -> str:
        """Refund an order."""
        amounts.append(cents)
        return f"Refunded {cents}."

    await serve(AgentConfig(name="desk", model=MODELS["messages"], tools=[refund, ask_user]))
    return amounts


@pytest.fixture
def load(chat, api, own):
    """`await load()` loads the page anew, on this test's thread."""
    url = f"{api(max_body_bytes=100_000).url}/v1/ag-ui/desk"
    return lambda **options: chat.do("open", {"url": url, "threadId": own, "token": TOKEN} | options)


def stop_at(chat, text):
    once = [chat.stop]
    return lambda shown: once.pop()() if once and text in shown else None


async def test_text_uploads_and_approvals_with_a_plain_http_agent(chat, load, provider, refunded, monkeypatch):
    await load()
    provider.script(say(story := "A red\u2028square, \x85seen from above.", chunks=10, seconds=0.5))
    view = await chat.do("send", "What is this?", [PHOTO])
    assert (view.shown, view.errors) == (["What is this?", story], []) and len(provider.requests[0].files) == 1

    provider.script(calls(("refund", {"cents": 1}), ("refund", {"cents": 2}), text="One moment."), say("One of two."))
    view = await chat.do("send", "Refund both.")
    assert len(view.asked) == 2 and (chat.name == "copilotkit" or view.buttons == 2)
    view = await chat.do("decide", [YES, NO])
    assert view.shown[3:5] == ["One moment.", "refund: Refunded 1."] and view.shown[6:] == ["One of two."]
    assert "[denied]" in view.shown[5] and "Too old." in view.shown[5] and refunded == [1]

    provider.script(call("ask_user", question="How much?"), call("refund", cents=3), http_error(400, "Bad model."))
    assert (await chat.do("send", "One more.")).asked[0]["message"] == "How much?"
    await chat.do("decide", [{"answer": "Three."}])
    [again] = (await chat.do("decide", [YES | {"editedArgs": {"cents": "many"}}])).asked
    assert "cents" in again["metadata"]["endstop"]["refusal"]
    view = await chat.do("decide", [YES | {"editedArgs": {"cents": 4}}])
    assert view.shown[-2] == "ask_user: Three." and view.shown[-1].endswith("Refunded 4.")
    assert "Bad model." in view.errors[0]

    # Neither that failed resume nor a refused upload keeps a later message from its reply.
    for file, cause in [
        (upload("cut.png", image()[:60], "image/png"), "cut.png"),
        (upload("song.mp3", b"ID3", "audio/mpeg"), "has audio"),
        (upload("huge.png", bytes(200_000), "image/png"), "too large"),
    ]:
        assert cause in (await chat.do("send", "Look.", [file])).errors[0]
    provider.script(call("refund", cents=5), say("Done."))
    monkeypatch.setattr(mirror, "LARGEST_SNAPSHOT", 10)
    assert (await chat.do("send", "Forget those. \ud83d")).errors == []
    assert (await chat.do("decide", [YES])).shown[-2:] == ["refund: Refunded 5.", "Done."]
    assert "Look." not in str(provider.requests[-1].user_texts) and "paint" not in str(provider.requests[-1].body)

    # With this agent Stop only closes the stream. The turn goes on, and the next message joins it.
    provider.script(calls(("refund", {"cents": 6}), text="Let me see. " * 20, chunks=20, seconds=0.6), say("Six."))
    once = [chat.stop]
    view = await chat.do("send", "Wait.", on_change=lambda shown: once and "Let me" in shown[-1] and once.pop()())
    if not view.asked:  # On a slow machine, the reply may have ended first.
        view = await chat.do("send", "Go on.")
    assert len(view.asked) == 1 and (await chat.do("decide", [YES])).shown[-1] == "Six." and refunded == [1, 4, 5, 6]


async def test_stop_regenerate_edit_reload_and_a_customer_with_the_guides_agent(chat, load, provider, refunded):
    await load(source=guides_agent())
    provider.script(call("refund", cents=1), hang("Once upon"), say("First."), say("Second."), say("Third."))
    await chat.do("send", "Refund, and tell a story.")
    # The model has yet to finish, so this text was streamed.
    await chat.do("decide", [YES], on_change=stop_at(chat, "Once upon"))
    await provider.until(disconnects=1)
    view = await chat.do("send", "Be brief.")
    assert (view.shown[1:], view.errors) == (["refund: Refunded 1.", "Once upon", "Be brief.", "First."], [])
    assert (await chat.do("regenerate")).shown[3:] == ["Be brief.", "Second."]
    assert (await chat.do("edit", "Be kind.")).shown[3:] == ["Be kind.", "Third."]

    provider.script(call("refund", cents=2), say("Refunded."), say("As I said."))
    await chat.do("send", "Refund again.")
    await load(source=guides_agent())
    view = await chat.do("send", "Are you there?")
    assert len(view.asked) == 1 and (chat.name == "copilotkit" or view.buttons == 1)
    assert (await chat.do("decide", [YES])).shown == ["Are you there?", "refund: Refunded 2.", "Refunded."]
    assert (await chat.do("regenerate")).shown[-1] == "As I said." and refunded == [1, 2]
    assert provider.requests[-1].user_texts[-1].startswith("Are you there?")
    assert "don't do it twice" in provider.requests[-1].user_texts[-1]

    await load(source=guides_agent(), token="customer")
    provider.script(call("ask_user", question="Which order?"), hang("Looking"), say("Goodbye."))
    assert (await chat.do("send", "Help.", [PHOTO])).asked[0]["message"] == "Which order?"
    await chat.do("decide", [{"answer": "Nine."}], on_change=stop_at(chat, "Looking"))
    await provider.until(disconnects=2)
    assert (await chat.do("send", "Enough.")).shown == ["Help.", "Looking", "Enough.", "Goodbye."]

    if chat.name == "copilotkit":  # assistant-ui sends no message while a question is open.
        provider.script(call("ask_user", question="Which colour?"), say("Blue it is."))
        await chat.do("send", "Paint it.")
        view = await chat.do("send", "Blue.")
        assert (view.shown[-1], view.asked, provider.requests[-1].results[-1]) == ("Blue it is.", [], "Blue.")
