import asyncio

from endstop import AgentConfig, WaitFor, tool
from endstop.testing import ScriptedModel, call
from tests.support.runs import seen


@tool
def export(job: str) -> WaitFor:
    """Export."""
    return WaitFor(job)


async def test_a_scheduled_run_waits_for_its_deliveries(cli, client, serve):
    def recount(request):
        return " ".join(message.text for message in request.messages[-2:])

    model = ScriptedModel([call("export", job="a"), call("export", job="b")], recount)
    await serve(AgentConfig(name="nightly", model=model.name, tools=[export]))
    id = client.task_queue
    created = await cli("schedule", "create", "nightly", "Go.", "--id", id, "--cron", "0 3 29 2 *")
    assert created.status == 0 and "The next run is at" in created.out
    assert (await cli("schedule", "pause", id, "--json")).json["paused"]
    assert (await cli("schedule", "trigger", id)).status == 0
    while not any(each["id"] == id and each["runs"] for each in (await cli("schedule", "list", "--json")).json_lines):
        await asyncio.sleep(0.05)
    run = client.get((await client.get_schedule(id).describe()).runs[0])
    assert run.id in (await cli("schedule", "list")).out
    assert not (await cli("schedule", "resume", id, "--json")).json["paused"]
    assert (await cli("schedule", "delete", id, "--json")).json == {"deleted": id}
    assert (await cli("schedule", "pause", id)).status == 2

    await seen(run, "wait_started", 2)
    assert "waiting  export waits for 'a' until" in (await cli("show", run.id)).out
    assert "No call waits for 'typo'" in (await cli("deliver", run.id, "typo")).out
    assert (await cli("deliver", run.id, "a", "{", "--parse")).status == 2
    assert (await cli("deliver", run.id, "a", '{"rows": 12}', "--parse")).out == "Delivered 'a'.\n"
    assert (await cli("deliver", run.id, "b", "-", stdin=b"Done.\n")).status == 0
    assert (await run.result()).parsed == '{"rows":12} Done.'


async def test_a_bad_timetable_is_refused(cli):
    for flags in [(), ("--cron", "* *"), ("--every", "1h", "--timezone", "Mars")]:
        assert (await cli("schedule", "create", "nightly", "Go.", "--id", "a", *flags)).status == 2
