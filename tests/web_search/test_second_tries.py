"""A retry or a fork keeps the sources that a summary took out of the transcript. The provider is on loopback."""

import pytest
from pydantic import BaseModel

from endstop import tool
from tests.support.databases import delete_histories
from tests.support.provider import Search, call, http_error, say
from tests.support.runs import journal
from tests.web_search.pages import CITES, CLAUDE, FERRY, SEARCH, TEXT, TIDES, guide

WEATHER = ("https://weather.example/oslo", "Weather")
CITING = call("read").with_(searches=(SEARCH,), text=TEXT, cites=CITES[:1])
READING = [call("read")] * 6
# It names a page that was found and never cited.
ANSWER = call("submit_output", text=f"Six. See {FERRY[0]}.")


class Advice(BaseModel):
    text: str


@tool(read_only=True)
def read() -> str:
    return "word " * 900


@pytest.fixture
async def agent(provider, serve):
    await serve(agent := guide(CLAUDE, read, context_window=6_000, output_schema=Advice))
    return agent


@pytest.fixture
def steps(provider):
    """The replies to come. While there is none, the provider refuses every call."""
    steps = []

    def respond(request):
        if not request.tools:
            return say("It was looked up.")
        return steps.pop(0) if steps else http_error(403)

    provider.respond = respond
    return steps


async def sources(run):
    (result := await run.result()).unwrap()
    return [each.url for each in result.citations]


async def failed_after_a_summary(run):
    assert (await run.result()).error and await journal(run, "compacted")
    return run


async def test_a_retry_has_them_and_so_has_its_own_retry(client, agent, steps):
    steps += [CITING, *READING]
    retry = await (await failed_after_a_summary(await client.start(agent, "When?"))).retry()
    assert (await retry.result()).error
    steps.append(ANSWER)
    assert await sources(await retry.retry()) == [TIDES[0], FERRY[0]]


async def test_a_run_that_took_the_id_of_an_expired_try_lends_none(client, agent, steps):
    first = await client.start(agent, "When?")
    await first.result()
    await (retry := await first.retry()).result()
    await delete_histories(client, first.id)
    steps += [CITING, *READING, ANSWER, ANSWER]
    assert await sources(await client.start(agent, "Someone else's question.", id=first.id))
    assert await sources(await retry.retry()) == []


async def test_a_fork_has_those_from_before_its_step(client, agent, steps):
    later = call("read").with_(searches=(Search("weather", (WEATHER,)),), text="Rain.", cites=(("Rain.", WEATHER),))
    steps += [CITING, *READING, later, ANSWER, ANSWER]
    run = await client.start(agent, "When?")
    assert await sources(run) == [TIDES[0], WEATHER[0], FERRY[0]]
    [step] = [event.step for event in await journal(run, "model_replied") if event.turn.text == "Rain."]
    assert await sources(await run.fork(step=step)) == [TIDES[0], FERRY[0]]


@pytest.mark.parametrize("is_closed", [False, True])
async def test_the_retry_of_a_turn_has_only_that_turns(client, agent, steps, is_closed):
    first = call("submit_output", text="Rain.").with_(
        searches=(Search("weather", (WEATHER,)),), text="Rain.", cites=(("Rain.", WEATHER),)
    )
    steps += [first, CITING, *READING]
    chat = client.conversation(client.task_queue, agent)
    assert await sources(await chat.send("Will it rain?")) == [WEATHER[0]]
    turn = await failed_after_a_summary(await chat.send("When?"))
    steps.append(ANSWER)
    if is_closed:
        await chat.close()
        await client.get(chat.id).result()
    assert await sources(await turn.retry()) == [TIDES[0], FERRY[0]]
