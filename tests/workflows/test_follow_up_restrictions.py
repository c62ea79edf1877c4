"""A follow-up may do no more than the run before it, unless its caller says so. The provider is scripted."""

import pytest

from endstop import AgentConfig, Worker, tool
from endstop.workflows.wire import WORKFLOW
from tests.support.provider import call, calls, http_error, say
from tests.support.runs import journal, statuses

MODEL = "compat/local"


@pytest.fixture
def ran():
    return []


@pytest.fixture
def desk(ran, provider):
    @tool
    def pay() -> None:
        ran.append("pay")

    @tool
    def note() -> None:
        ran.append("note")

    def respond(request):
        return say("Done.") if request.entries[-1].kind == "result" else calls(("pay", {}), ("note", {}))

    provider.respond = respond
    return AgentConfig(name="desk", model=MODEL, tools=[pay, note])


@pytest.fixture
def follow(client, ran):
    """Gives the ended follow-up, and the tools that really ran in it."""

    async def follow(earlier, agent="desk", **options):
        ran.clear()
        await (run := await client.start(agent, "More.", after=earlier.id, **options)).result()
        return run, sorted(ran)

    return follow


async def test_an_allowlist_holds_down_a_chain_until_a_caller_gives_another(client, serve, desk, follow, ran):
    async with Worker(client, [desk]):
        await (first := await client.start(desk, "Go.", allowed_tools=["note"])).result()
    await serve(desk)
    second, in_second = await follow(first, desk)
    never_began, _ = await follow(second, "nobody")
    fourth, in_fourth = await follow(never_began)
    assert (in_second, in_fourth, (await statuses(fourth))[-2:]) == (["note"], ["note"], ["denied", "ok"])

    assert (await follow(fourth, allowed_tools=["pay"]))[1] == ["pay"]
    lifted, in_lifted = await follow(fourth, allowed_tools=["*"])
    assert in_lifted == (await follow(lifted))[1] == ["note", "pay"]

    ran.clear()
    request, id = {"agent": "desk", "input": "More.", "after": second.id}, f"{first.id}-json"
    await client.temporal.execute_workflow(WORKFLOW, request, id=id, task_queue=client.task_queue)
    assert ran == ["note"]


async def test_another_agent_and_its_sub_agent_keep_the_allowlist_in_a_retry(
    client, serve, provider, desk, follow, ran
):
    lead = AgentConfig(name="lead", model=MODEL, tools=[desk.as_tool()])
    wider = AgentConfig(name="wider", model=MODEL, tools=[desk.as_tool(), tool(name="own")(lambda: None)])
    await serve(lead, wider)
    provider.script(say("Done."), http_error(400), call("desk", task="Pay."))
    await (first := await client.start(wider, "Go.", allowed_tools=["own", "desk", "note"])).result()
    failed, _ = await follow(first, lead)
    assert ((await (await failed.retry()).result()).ending, ran) == ("success", ["note"])


async def test_a_follow_up_of_a_rehearsal_is_one_unless_it_asks_for_every_tool(client, serve, desk, follow):
    async with Worker(client, [desk]):
        await (first := await client.start(desk, "Go.", allowed_tools=["*"])).result()
        await (fork := await first.fork()).result()
    await serve(desk)
    second, in_second = await follow(fork)
    assert (await follow(fork, id=second.id))[0].id == second.id
    third, in_third = await follow(second, allowed_tools=["pay"])
    assert (in_second, in_third, (await statuses(third))[-2:]) == ([], [], ["ok", "denied"])
    assert ((await journal(third, "run_started"))[0].is_rehearsal, list(await third.effects())) == (True, [])
    assert (await follow(third, allowed_tools=["*"]))[1] == ["note", "pay"]
