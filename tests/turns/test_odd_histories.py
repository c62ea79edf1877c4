"""Whatever a model, a tool or a user has put in a conversation, the next request is one that providers take."""

import pytest

from endstop import AgentConfig, tool
from endstop.testing import conversation_in_memory
from tests.support.provider import MODELS, call, calls, say
from tests.support.provider_replies import FORMATS

SNOWFLAKE = 2512292042121000001


@tool
def find(id: int) -> str:
    """Find a row."""
    return {0: " \n", 1: "Half an emoji: \ud83d"}.get(id, f"Row {id}.")


async def after(provider, api, message, *replies):
    """The request for the turn after this one, which the provider takes at the first try."""
    provider.script(*replies, say("Still here."))
    async with conversation_in_memory(AgentConfig(name="desk", model=MODELS[api], tools=[find])) as chat:
        first, second = [await (await chat.send(each)).result() for each in (message, "Hello?")]
    assert (first.error, second.parsed, provider.rejections, provider.trials) == (None, "Still here.", [], [])
    return provider.requests[-1]


@pytest.mark.parametrize("api", MODELS)
async def test_half_an_emoji_from_a_user_or_a_tool(api, provider):
    request = await after(provider, api, "Look: \ud83d", call("find", id=1), say("Found."))
    assert (request.user_texts[0], request.results) == ("Look: \ufffd", ["Half an emoji: \ufffd"])


@pytest.mark.parametrize("api", MODELS)
async def test_a_reply_or_a_result_that_is_only_white_space(api, provider):
    request = await after(provider, api, "Look.", calls(("find", {"id": 0}), text="\n\n"), say(" "), say("Nothing."))
    assert all(entry.text.strip() for entry in request.entries)


@pytest.mark.parametrize("api", MODELS)
async def test_a_made_up_tool_whose_name_no_provider_takes(api, provider):
    request = await after(provider, api, "Look.", call('find" id="7" ' + "x" * 400), say("Sorry."))
    [name] = request.texts("call")
    assert name.isidentifier() and len(name) <= 64


@pytest.mark.parametrize("api", MODELS)
async def test_an_id_of_nineteen_digits_keeps_them_all(api, provider):
    request = await after(provider, api, "Look.", call("find", id=SNOWFLAKE), say("Found."))
    assert request.results == [f"Row {SNOWFLAKE}."] and str(request.body).count(str(SNOWFLAKE)) == 2


@pytest.mark.parametrize("api", MODELS)
async def test_a_server_that_gives_every_call_the_same_id(api, provider, monkeypatch):
    reply = FORMATS[api]
    monkeypatch.setitem(FORMATS, api, lambda request, step, serial: reply(request, step, 1))
    request = await after(provider, api, "Look.", call("find", id=2), call("find", id=3), say("Found."))
    assert request.results == ["Row 2.", "Row 3."]
