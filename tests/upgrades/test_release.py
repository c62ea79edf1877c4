"""What each release really stored opens whole in today's code. The model is scripted, and all else is real."""

import asyncio
import json

import pytest

from endstop.runs.deleting import deleter
from tests.support.provider import call, say
from tests.support.provider_caches import MARKERS
from tests.support.release import RELEASES
from tests.support.runs import histories, item_id, journal
from tests.upgrades import release_agents
from tests.upgrades import release_user as user
from tests.upgrades.fields import within
from tests.upgrades.release_runs import ANSWER, BATCH, FAR_OFFSET, HISTORY_BYTES, PAY, RUNS, ScriptedReplies, task

pytestmark = pytest.mark.parametrize("version", RELEASES)

AGENTS = release_agents.__name__
# A run records these. The time-out is how long the runs whose worker is killed must wait.
RELEASE_OPTIONS = {"heartbeat_interval": 0.2, "heartbeat_timeout": 30, "max_history_bytes": HISTORY_BYTES}
ASKING_FOR_REASONING = {"thinking": {"type": "adaptive", "display": "summarized"}, "reasoning": {"summary": "auto"}}


@pytest.mark.timeout(400)  # Twenty runs, twice over, take minutes on a busy machine.
async def test_the_releases_runs_are_read_finished_and_followed_up(
    version, in_release, spawn, client, provider, tmp_path
):
    scripts = {name: scenario.script for name, scenario in RUNS.items()}
    provider.respond = model = ScriptedReplies(scripts | {f"{name}_again": [ANSWER] for name in RUNS})
    worker = await spawn(AGENTS, release=version, **RELEASE_OPTIONS)
    ids = await in_release(user.start_all, [name for name in RUNS if name not in ("backoff", "unseen")])
    ids["backoff"] = await in_release(user.start, "backoff")  # Last, so that its timer outlives the worker.
    await worker.kill()
    ids["unseen"] = await in_release(user.start, "unseen")
    sent = {name: list(requests) for name, requests in model.requests.items()}

    # With no worker up, each client replays the histories with its own code.
    then, now = await asyncio.gather(in_release(user.read_all, ids), user.read_all(ids))
    await check_that_each_run_is_what_its_name_says(client, ids, then)
    for name in RUNS:
        assert within(then[name], now[name]) == then[name], name

    async def go_on(name):
        run = client.get(ids[name])
        if RUNS[name].state != "ended":
            await finish(run, then[name])
            check_requests(sent[name], model.requests[name][len(sent[name]) :])
        ended = [event.result for event in await journal(run, "tool_ended")]
        assert [result.status for result in ended if result.tool != "submit_output"] == RUNS[name].statuses
        await follow_up(client, run, f"{name}_again")
        last, [again] = model.requests[name][-1], model.requests[f"{name}_again"]
        assert calls_and_results(again)[: len(calls_and_results(last))] == calls_and_results(last)

    await spawn(AGENTS, heartbeat_timeout=30)
    async with asyncio.timeout(120):
        await user.side_by_side({name: go_on(name) for name in RUNS})

    last = {name: requests[-1] for name, requests in model.requests.items()}
    for name in ("paused", "mid_batch"):
        assert last[name].user_texts == [task(name), "Be brief."]
    assert last["mid_batch"].results == [release_agents.page(**arguments) for _, arguments in BATCH] + ["paid 5"]
    assert last["artifact"].results[-1].endswith("\n" + "." * (100_000 - FAR_OFFSET))
    first_key, second_key = last["in_an_idempotent_tool"].results[0].split()
    assert first_key == second_key
    [charged] = last["in_another_tool"].results
    assert charged.startswith("[outcome_unknown]") and charged.endswith("halfway")
    assert len((tmp_path / f"{ids['in_another_tool']}.keys").read_text().split()) == 1
    assert [event.kind for event in await journal(client.get(ids["in_a_model_call"]), "model_failed")] == ["lost"]


async def check_that_each_run_is_what_its_name_says(client, ids, read):
    def events(name, type):
        return [event for event in read[name]["events"] if event["type"] == type]

    assert {name: read[name]["status"]["state"] for name in RUNS} == {name: RUNS[name].state for name in RUNS}
    assert {name: read[name]["status"]["ending"] for name in RUNS if read[name]["result"]} == {
        name: "terminated" if name == "terminated" else "success" for name in RUNS if RUNS[name].state == "ended"
    }
    for name, method in {"summary": "summary", "after_a_summary": "summary", "trim": "trim"}.items():
        assert {event["method"] for event in events(name, "compacted")} == {method}, name
    for name, is_paged in {"continued_inline": False, "continued_paged": True, "mid_batch": False}.items():
        _, *later = await histories(client, ids[name])
        assert later, name
        assert any('"endstop.carry"' in history.to_json() for history in later) == is_paged, name
    assert len(events("mid_batch", "tool_ended")) == len(BATCH)
    assert read["backoff"]["events"][-1]["retry_in"]
    assert not events("unseen", "run_started")
    assert [child["status"]["state"] for child in read["sub_agent"]["sub_agents"]] == ["ended"]
    assert [pending["agent"] for pending in read["sub_agent_approval"]["pending"]] == ["helper"]


async def finish(run, then):
    """Give a run in flight what it waits for, and check that it goes on from where the release left it."""
    if then["status"]["state"] != "running":
        # It stands still, so today's worker must answer as the release read it.
        assert within(then, await user.read(run.id)) == then
    if then["status"]["state"] == "paused":
        await run.resume()
    for pending in then["pending"]:
        await run.approve(pending["id"])
    assert (await run.result()).unwrap() == 7
    now = await user.read(run.id)
    for part in ("events", "transcript"):
        assert within(then[part], now[part][: len(then[part])]) == then[part]
    assert [event["cursor"] for event in now["events"]] == list(range(1, len(now["events"]) + 1))


def check_requests(releases, todays):
    """Each of today's requests begins as the release's last one to the same agent did."""
    assert todays
    for old in {tuple(request.tools): request for request in releases}.values():
        same_agent = [request for request in todays if ("helper" in request.tools) == ("helper" in old.tools)]
        assert same_agent
        settings, messages = parts(old)
        for new_settings, new_messages in map(parts, same_agent):
            assert new_settings == settings
            assert new_messages[: len(messages)] == messages


def parts(request):
    """A request's body, as all but its messages, and its messages. The cache's mark moves on with each request."""

    def unmarked(fields):
        fields = {key: value for key, value in fields.items() if key not in MARKERS}
        for key in ("content", "output"):  # OpenAI's mark needs a text to be written as a block.
            match fields.get(key):
                case [{"type": "input_text", "text": text}]:
                    fields[key] = text
        return fields

    body = json.loads(json.dumps(request.body), object_hook=unmarked)
    # Asking to be shown the reasoning that a model does anyway changes nothing that the model reads.
    for field, asking in ASKING_FOR_REASONING.items():
        if body.get(field) == asking:
            del body[field]
    return body, body.pop("input" if request.api == "responses" else "messages")


def calls_and_results(request):
    """What a follow-up must keep word for word. It is a new run, with its own instructions and notes."""
    return [entry for entry in request.entries if entry.kind in ("assistant", "call", "result")]


async def follow_up(client, run, name):
    again = await client.start("desk", task(name), after=run.id)
    assert (await again.result()).unwrap() == 7
    earlier = [(message.role, message.text) for message in await run.transcript()]
    assert [(message.role, message.text) for message in await again.transcript()][: len(earlier)] == earlier


async def test_the_releases_client_starts_approves_and_reads_a_run_on_todays_worker(in_release, serve, provider):
    await serve(release_agents.desk)
    for by_name, instructions in {True: "Do the task.", False: "Be kind."}.items():
        provider.script(PAY, ANSWER)
        then = await in_release(user.start_and_approve, "Go.", by_name)
        assert (then["result"]["parsed"], then["result"]["error"]) == (7, None)
        assert provider.requests[-1].system == instructions
        assert provider.requests[-1].results[0].endswith("paid 9")
        assert within(then, await user.read(then["status"]["id"])) == then


async def test_the_releases_memory_and_feedback_are_recalled_and_added_to(in_release, provider, tmp_path):
    database = str(tmp_path / "desk.db")
    provider.script(say("Refunded."), say("Sent a new one."), say("Repaired."))
    await in_release(user.remember, database, "c7", ["The kettles leak.", "Café kettle, 水壶坏了"])
    for query, found in {"kettle": 2, "leaking": 1, "cafe": 1, "水壶": 1}.items():
        then = await in_release(user.recall, database, "c7", query)
        assert (len(then["memory"]), len(then["feedback"])) == (found, found)
        assert within(then, await user.recall(database, "c7", query)) == then
    assert await user.recall(database, "c8", "kettle") == {"memory": [], "feedback": []}

    await user.remember(database, "c7", ["Another kettle."])
    assert "Refunded." in provider.requests[-1].system and "Sent a new one." in provider.requests[-1].system
    now = await user.recall(database, "c7", "kettle")
    assert (len(now["memory"]), len(now["feedback"])) == (3, 3)


async def test_the_releases_run_is_deleted_with_its_large_result_and_memory(
    in_release, serve, client, provider, tmp_path, monkeypatch
):
    monkeypatch.setattr(deleter, "GONE_PATIENCE", 0)
    provider.script(call("page", n=1, size=100_000), say("Refunded."), say("Again."))
    id = await in_release(user.remember_a_large_result, str(database := tmp_path / "desk.db"))
    agent = release_agents.remembering(database)
    await serve(agent.with_(tools=[release_agents.page]))
    await (later := await client.start(agent.name, "More.", after=id, context={"customer": "c7"})).result()
    assert (await client.delete(later.id)).files == 0
    deletion = await client.delete(id)
    assert (deletion.files, deletion.memories, b"kettl" in database.read_bytes()) == (1, 2, False)


async def test_the_releases_half_done_batches_go_on_and_repeat_nothing(in_release, serve, client, provider, tmp_path):
    scripts = {"done": [ANSWER], "open": [PAY, ANSWER], "unstarted": [ANSWER]}
    for own_worker in (True, False):
        provider.respond = model = ScriptedReplies(scripts)
        out = tmp_path / f"{own_worker}.jsonl"
        open_id = await in_release(user.leave_a_batch, list(scripts), str(out), own_worker)
        written = out.read_bytes()
        assert len(written.splitlines()) == 1

        if not own_worker:
            await serve(release_agents.sorter)
        async with asyncio.timeout(90), asyncio.TaskGroup() as group:
            working = group.create_task(user.work_through(scripts, out, own_worker))
            await client.get(open_id).approve(await item_id(client.get(open_id), "call_1"))
        rows = [json.loads(line) for line in out.read_bytes().splitlines()]
        assert out.read_bytes().startswith(written)
        assert [(row["input"], row["parsed"]) for row in rows] == [(task(name), 7) for name in scripts]
        assert rows[1]["run_id"] == open_id
        assert (working.result().endings, working.result().usage.llm_calls) == ({"success": 3}, 4)
        assert [len(requests) for requests in model.requests.values()] == [1, 2, 1]
