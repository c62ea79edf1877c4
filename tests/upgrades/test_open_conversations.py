"""An open conversation takes the newest version of the loop at its next turn, and never within one."""

from dataclasses import replace
from uuid import uuid4

import pytest

from endstop import AgentConfig, EndstopError, ToolResult, Worker, tool
from endstop.loop.versions import VERSIONS, latest
from tests.support.provider import call, say
from tests.support.runs import happened, histories, journal, seen


@tool(approval=True)
def pay() -> str:
    return "Paid."


AGENT = AgentConfig(name="agent", model="claude-sonnet-5-5", tools=[pay])
OLD_WORDS = latest().words.denied.format(reason="").strip()


@pytest.fixture(autouse=True)
def asks_once_in_each_turn(provider):
    provider.respond = lambda request: say("Done.") if len(provider.requests) % 2 else call("pay")


@pytest.fixture
def release(monkeypatch):
    """`release(words)` makes a newer version, which differs in how it tells the model of a denial."""

    def release(words):
        version = replace(latest(), number=latest().number + 1, words=replace(latest().words, denied=words))
        monkeypatch.setitem(VERSIONS, version.number, version)
        return version.number

    return release


async def deny(turn):
    await turn.deny((await seen(turn, "asked")).pending.id)
    assert (await turn.result()).parsed == "Done."


async def denials(chat):
    return [message.content for message in await chat.transcript() if isinstance(message, ToolResult)]


@pytest.mark.parametrize("options", [{}, {"max_history_events": 1}], ids=["one-execution", "continued"])
async def test_the_running_turn_keeps_its_version_and_the_next_takes_the_newest(client, serve, release, options):
    chat = client.conversation(f"chat-{uuid4()}", AGENT)
    async with Worker(client, [AGENT], **options):
        await deny(first := await chat.send("One."))
        second = await chat.send("Two.")
        await seen(second, "asked")
        third = await chat.send("Three.")  # It waits in the queue, so its turn begins as the second ends.
        before = await journal(first), await first.result()
    release("Skipped words.")
    release("New words.")
    async with Worker(client, [AGENT], **options):
        await deny(second)
        await deny(third)
    release("Newest words.")
    async with Worker(client, [AGENT], **options):
        await deny(await chat.send("Four."))
        await chat.close()
        await client.get(chat.id).result()
    # With no worker, all of this is read by a replay.
    assert await denials(chat) == [OLD_WORDS, OLD_WORDS, "New words.", "Newest words."]
    assert (await journal(first), await first.result()) == before
    assert (len(await histories(client, chat.id)) > 1) == bool(options)


async def test_a_worker_that_is_too_old_for_a_turn_leaves_it_to_a_newer_one(client, serve, release, monkeypatch):
    chat = client.conversation(f"chat-{uuid4()}", AGENT)
    async with Worker(client, [AGENT]):
        await deny(await chat.send("One."))
    newer = VERSIONS[release("New words.")]
    async with Worker(client, [AGENT]):
        turn = await chat.send("Two.")
        item = (await seen(turn, "asked")).pending
    monkeypatch.delitem(VERSIONS, newer.number)
    async with Worker(client, [AGENT]):
        await client.temporal.get_workflow_handle(chat.id).signal("deny", item.id)
        await happened(client, chat.id, "workflow_task_failed")
    monkeypatch.setitem(VERSIONS, newer.number, newer)
    await serve(AGENT)
    assert (await turn.result()).parsed == "Done."
    assert await denials(chat) == [OLD_WORDS, "New words."]


async def test_a_client_that_is_too_old_for_a_continued_conversation_is_told_so(client, release, monkeypatch):
    chat = client.conversation(f"chat-{uuid4()}", AGENT)
    newer = release("New words.")
    async with Worker(client, [AGENT], max_history_events=1):
        await deny(await chat.send("One."))
    monkeypatch.delitem(VERSIONS, newer)
    with pytest.raises(EndstopError, match="its worker has a newer Endstop"):
        await chat.transcript()
