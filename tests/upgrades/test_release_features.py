"""Conversations, waits, files, effects, schedules and exports that a release left go on under today's code.

The model is scripted, and all else is real.
"""

import asyncio
import re
from uuid import uuid4

import pytest

from endstop import Budget, RunNotFoundError
from endstop.loop.versions import latest
from endstop.testing import replay
from tests.support.provider import call, http_error, refusal, say
from tests.support.release import RELEASES
from tests.support.runs import histories, journal, statuses
from tests.upgrades import feature_agents
from tests.upgrades import feature_user as user
from tests.upgrades.features import BOOK, DELEGATE, DONE, REFUND, TO_BILLING, TO_FRONT
from tests.upgrades.fields import within

pytestmark = pytest.mark.parametrize("version", [version for version, each in RELEASES.items() if each.loop >= 2])

VERSION_MARKER = rb'endstop-loop-(\d+)(-after-\d+)?"'


@pytest.fixture
async def old_worker(version, spawn, provider):
    return await spawn(feature_agents.__name__, release=version, heartbeat_timeout=30)


@pytest.fixture
def upgrade(old_worker, serve, tmp_path, monkeypatch):
    """`await upgrade()` kills the release's worker, and starts today's."""
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))

    async def upgrade():
        await old_worker.kill()
        await serve(feature_agents.front)

    return upgrade


async def versions_and_replies(client, id):
    """In the history's order: the number of each version of the loop that it marks, and "reply" for each model call."""
    found = []
    for event in [event for history in await histories(client, id) for event in history.events]:
        if event.activity_task_scheduled_event_attributes.activity_type.name == "endstop.CallModel":
            found.append("reply")
        if marked := re.search(VERSION_MARKER, event.marker_recorded_event_attributes.SerializeToString()):
            found.append(int(marked[1]))
    return found


async def test_a_conversation_ends_its_turn_on_the_old_loop_and_takes_the_new_one_at_the_next(
    version, in_release, upgrade, client, provider
):
    # The provider refuses a request in which anything before Claude's signed thinking has changed.
    provider.script(TO_BILLING, say("Which order?"), REFUND.with_(thinking="This needs approval."))
    await in_release(user.leave_a_conversation, id := f"chat-{uuid4()}")
    then, first_turn = await in_release(user.read, id), await in_release(user.read_turn, id, "m1")
    assert (then["status"]["agent"], then["status"]["state"]) == ("billing", "needs_approval")

    await upgrade()
    assert within(then, await user.read(id)) == then
    provider.script(say("Refunded."), TO_FRONT, say("You're welcome."))
    chat = client.conversation(id, "front")
    await chat.turn("m2").approve(then["pending"][0]["id"])
    assert [(await chat.turn(message).result()).unwrap() for message in ("m2", "m3")] == [
        "Refunded.",
        "You're welcome.",
    ]
    assert [request.system for request in provider.requests[3:]] == ["Settle bills."] * 2 + ["Help the guest."]
    assert provider.requests[-1].user_texts[1:] == ["Refund it.", "Thank you."]

    old, new = RELEASES[version].loop, latest().number
    upgraded = [new] if new > old else []
    assert await versions_and_replies(client, id) == [old, *["reply"] * 4, *upgraded, *["reply"] * 2]

    await chat.close()
    await client.get(id).result()  # From here on it is read by a replay of the whole history.
    now = await user.read(id)
    assert within(first_turn, await user.read_turn(id, "m1")) == first_turn
    assert within(then["events"], now["events"][: len(then["events"])]) == then["events"]
    assert texts(now["transcript"])[: len(then["transcript"])] == texts(then["transcript"])


def texts(transcript):
    """A handoff marks earlier thinking as stale, and changes nothing else."""
    return [{name: value for name, value in message.items() if name != "native"} for message in transcript]


def first_message(request):
    """Without the cache's mark, which moves on with each request."""
    return [block | {"cache_control": None} for block in request.body["messages"][0]["content"]]


async def test_waits_and_a_schedule_go_on(in_release, upgrade, client, provider):
    waits, sleeps, delegates, scheduled = (f"{name}-{uuid4()}" for name in ("wait", "sleep", "parent", "schedule"))
    provider.script(call("export", key="job"), call("sleep", seconds=3_600), DELEGATE, call("export", key="job"))
    await in_release(user.leave_a_run, waits, "wait_started")
    await in_release(user.leave_a_run, sleeps, "wait_started")
    await in_release(user.leave_a_sub_agent_waiting, delegates)
    then = {id: await in_release(user.read, id) for id in (waits, sleeps)}
    schedule = await in_release(user.schedule, scheduled)

    await upgrade()
    assert within(then, {id: await user.read(id) for id in then}) == then
    provider.respond = lambda request: DONE
    await client.get(waits).deliver("job", "12 rows")
    assert (await client.get(waits).result()).unwrap() == "Done."
    assert provider.requests[-1].results == ["12 rows"]
    assert first_message(provider.requests[-1]) == first_message(provider.requests[0])
    await client.get(sleeps).steer("Wake up.")
    await client.get(delegates).deliver("job", "ready")
    for run in map(client.get, (sleeps, delegates)):
        assert ((await run.result()).unwrap(), await statuses(run)) == ("Done.", ["ok"])

    assert within(schedule, await user.read_schedule(scheduled)) == schedule
    await (handle := client.get_schedule(scheduled)).trigger()
    while not (runs := (await handle.describe()).runs):
        await asyncio.sleep(0.05)
    assert (await client.get(runs[0]).result()).unwrap() == "Done."
    assert provider.requests[-1].user_texts == ["Close the books."]
    await handle.delete()


async def test_ended_runs_are_undone_retried_forked_and_replayed(in_release, upgrade, client, provider, tmp_path):
    undone, failed, exported = f"undone-{uuid4()}", f"failed-{uuid4()}", tmp_path / "run.json"
    provider.script(call("book", room="loft"), DONE, BOOK, refusal())
    await in_release(user.leave_a_run, undone, "run_ended")
    await in_release(user.leave_a_run, failed, "run_ended")
    await in_release(user.save, undone, str(exported))
    effects = await in_release(user.undo, undone)
    then = {id: await in_release(user.read, id) for id in (undone, failed)}

    await upgrade()
    assert within(then, {id: await user.read(id) for id in then}) == then
    assert (await replay(feature_agents.front, exported)).unwrap() == "Done."
    assert [run.id async for run in client.list(labels={"case": failed})] == [failed]
    assert within(effects, await user.undo(undone)) == effects

    provider.script(BOOK, DONE, DONE)
    fork = await client.get(failed).fork(step=1)
    assert ((await fork.result()).unwrap(), provider.requests[-1].results) == ("Done.", ["booked attic"])
    assert await fork.effects() == []
    retry = await client.get(failed).retry(budget=Budget(max_llm_calls=3))
    assert ((await retry.result()).unwrap(), provider.requests[-1].results) == ("Done.", ["booked attic"])
    assert not await journal(retry, "tool_started")
    assert [effect.state for effect in await retry.undo()] == ["undone"]
    assert feature_agents.marker("undone", "log").read_text().splitlines() == ["booked loft", "booked attic"]


async def test_undos_that_were_left_unfinished_are_finished(
    in_release, old_worker, upgrade, spawn, version, client, provider
):
    failed, never_begun = f"failed-{uuid4()}", f"never-begun-{uuid4()}"
    provider.script(call("book", room="cellar"), DONE, BOOK, DONE)
    for id in (failed, never_begun):
        await in_release(user.leave_a_run, id, "run_ended")
    await in_release(user.undo, failed)
    await old_worker.kill()
    without_the_agent = await spawn("tests.upgrades.release_agents", release=version, wait_for_code=0)
    assert [effect["state"] for effect in await in_release(user.undo, never_begun)] == ["undo_failed"]
    await without_the_agent.kill()

    await upgrade()
    assert [effect.state for effect in await client.get(never_begun).undo()] == ["undone"]
    assert feature_agents.marker("undone", "log").read_text().splitlines() == ["booked attic"]
    await client.get(failed).undo()
    with pytest.raises(RunNotFoundError):
        await client.get(f"{failed}/undo-2").status()
    await client.get(failed).undo(retry_failed=True)
    assert len(await journal(client.get(f"{failed}/undo-2"), "undo_started")) == 1


async def test_turns_that_the_release_left_are_forked_undone_and_retried(in_release, upgrade, client, provider):
    provider.script(*[BOOK, DONE, BOOK, http_error(401)] * 2)
    ids = [f"chat-{uuid4()}" for _ in range(2)]
    for id in ids:
        await in_release(user.leave_a_failed_turn, id)
    await upgrade()
    # Either request is the first thing that its conversation hears of the newer loop.
    undone, retried = (client.conversation(id, "front") for id in ids)
    provider.script(say("Forked."), say("Noted."), say("Retried."))
    assert (await (await undone.turn("m1").fork(step=2)).result()).unwrap() == "Forked."
    assert provider.requests[-1].user_texts == ["Book."]
    assert [each.state for each in await undone.turn("m1").undo()] == ["undone"]
    await (await undone.send("And?")).result()
    assert "no longer stand: book {" in " ".join(provider.requests[-1].user_texts)
    again = await retried.turn("m2").retry()
    assert (await again.result()).unwrap() == "Retried."
    assert (provider.requests[-1].user_texts, len(await again.effects())) == (["Book.", "Book another."], 1)
    await retried.close()
    assert (await client.get(retried.id).result()).parsed == "Retried."
    assert [event.type for event in await journal(client.get(retried.id))].count("turn_ended") == 3  # By a replay.
