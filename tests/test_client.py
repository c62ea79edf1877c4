import asyncio
import json
import re
import threading

import pytest
from pydantic import BaseModel
from temporalio.api.workflowservice.v1 import RegisterNamespaceRequest

from endstop import (
    AgentConfig,
    Allow,
    Budget,
    Client,
    ConfigError,
    ControlError,
    Deny,
    RunNotFoundError,
    ServerError,
    SyncClient,
    Worker,
    run_agent,
    run_agent_sync,
    tool,
)
from endstop.server import find_binary
from tests.support.provider import KEY, call, gated, hang, http_error, refusal, say
from tests.support.runs import histories, journal, seen


class Total(BaseModel):
    cents: int


class Handoff(BaseModel):
    """Pass the case on."""

    why: str


@tool(approval=True)
def pay(cents: int) -> str:
    return f"paid {cents}"


@tool
def look() -> str:
    return "seen"


def cap(cents):
    return lambda call, context: Allow() if call.arguments["cents"] <= cents else Deny()


desk = AgentConfig(name="desk", model="compat/local", instructions="Base.", tools=[pay, look], output_schema=Total)
DONE = call("submit_output", cents=3)


async def test_the_same_id_is_one_run_also_after_it_ended(run, client, provider):
    provider.script(gated(gate := threading.Event(), DONE))
    first = await run(desk, id="twice")
    second = await client.start(desk, "Go.", id="twice")
    gate.set()
    result = await first.result()
    third = await client.start(desk, "Something else.", id="twice")
    assert await second.result() == await third.result() == await client.get("twice", desk).result() == result
    assert (result.run_id, len(provider.requests)) == ("twice", 1)


async def test_an_id_never_gives_another_agents_answer_or_a_wrong_type(run, client, provider):
    provider.script(DONE)
    await (handle := await run(desk)).result()
    other = AgentConfig(name="other", model="compat/local")
    for attempt in (client.start("other", "Go.", id=handle.id), run_agent(other, "Go.", id=handle.id)):
        with pytest.raises(ConfigError, match="taken by a run of agent 'desk'"):
            await attempt
    as_text = await client.get(handle.id, other.with_(name="desk")).result()
    assert (as_text.parsed, as_text.ending) == (None, "schema_validation_failed")


async def test_run_agent_says_how_to_end_a_wait_for_a_person(client, provider, monkeypatch, caplog):
    monkeypatch.setattr("endstop.runner.LOOK_EVERY", 0.05)
    provider.script(call("pay", cents=3), DONE)
    running = asyncio.create_task(run_agent(desk, "Go.", id="waits"))
    while "endstop approve waits call_1" not in caplog.text:
        await asyncio.sleep(0.05)
    with pytest.raises(TimeoutError, match=r"'waits' didn't end within 0\.3 s"):
        await asyncio.to_thread(lambda: SyncClient.connect().get("waits").result(timeout=0.3))
    with pytest.raises(ControlError, match=r"item's `\.id`"):
        await client.get("waits").approve(*await client.get("waits").pending())
    await client.get("waits").approve(re.search(r"endstop approve waits ([\w-]+)", caplog.text)[1])
    assert (await running).parsed == Total(cents=3)
    assert caplog.text.count("endstop approve") == 1


async def test_by_name_parsed_is_json_unless_a_type_is_given(serve, client, provider):
    provider.script(DONE)
    await serve(desk.with_(instructions="Variant."), desk)
    run = await client.start("desk", "Go.")
    assert ((await run.result()).parsed, provider.requests[0].system) == ({"cents": 3}, "Base.")
    assert (await client.get(run.id, output_schema=Total).result()).parsed == Total(cents=3)
    mismatch = await client.get(run.id, output_schema=Handoff).result()
    assert (mismatch.parsed, mismatch.ending) == (None, "schema_validation_failed")


async def test_the_result_names_its_terminal(run, provider):
    provider.script(call("hand_off", why="Fraud."))
    result = await (await run(desk.with_(terminals={"answer": Total, "hand_off": Handoff}))).result()
    assert (result.terminal, result.parsed) == ("hand_off", Handoff(why="Fraud."))
    assert provider.requests[0].tools[-2:] == ["answer", "hand_off"]


async def test_a_variants_data_travels_with_its_run(serve, client, provider):
    provider.script(call("look"))
    await serve(desk)
    variant = desk.with_(model="gpt-6-luna", instructions="Brief.", tools=[look], budget=Budget(max_llm_calls=1))
    assert (await (await client.start(variant, "Go.")).result()).ending == "max_llm_calls"
    [request] = provider.requests
    assert (request.model, request.system) == ("gpt-6-luna", "Brief.")
    assert request.tools == ["look", "read_artifact", "submit_output"]


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("nobody", {}, "no agent named 'nobody'. It serves: desk."),
        (desk.with_(policy=cap(5)), {}, "lacks this policy"),
        (desk.with_(output_schema=Handoff), {}, "lacks output_schema Handoff"),
        (desk.with_(policy=cap(100), tools=[tool(pay.function)]), {}, "lacks this tool pay"),
        (AgentConfig(name="desk", model="compat/local", policy=cap(5)), {}, "lacks policy"),
        (desk, {"allowed_tools": ["lok"]}, "names 'lok', but the tools are: look, pay."),
    ],
)
async def test_what_the_worker_lacks_is_refused(serve, client, provider, agent, options, message):
    await serve(desk, desk.with_(policy=cap(100)))
    result = await (await client.start(agent, "Go.", **options)).result()
    assert (result.ending, provider.requests) == ("invalid_config", [])
    assert message in result.error.message


@pytest.mark.parametrize(
    ("input", "options", "message"),
    [
        ("x" * 1_000_001, {}, "the limit is 1,000,000"),
        (" ", {}, "empty"),
        ({"q": 1}, {}, "must be a string"),
        ("Go.", {"context": {"db": object()}}, "dict of JSON data"),
        ("Go.", {"context": "x"}, "dict of JSON data, not str"),
        ("Go.", {"allowed_tools": "pay"}, "list of names"),
        ("Go.", {"context": {"blob": "x" * 70_000}}, "Pass ids"),
        ("Go.", {"allowed_tools": "look"}, "allowed_tools"),
        ("Go.", {"id": ""}, "An id is 1 to 200 bytes"),
    ],
    ids=range(9),
)
async def test_bad_input_is_refused_before_a_run_starts(client, input, options, message):
    with pytest.raises(ConfigError, match=message):
        await client.start(desk, input, **options)


@pytest.mark.parametrize("method", ["result", "status", "transcript", "pending", "cancel", "pause"])
async def test_an_unknown_run_is_a_clear_error(client, method):
    with pytest.raises(RunNotFoundError, match="There is no run 'nope'"):
        await getattr(client.get("nope"), method)()


async def test_another_kind_of_workflow_is_not_taken_for_a_run(client):
    await client.temporal.start_workflow("Order", id="not-a-run", task_queue="nobody")
    with pytest.raises(RunNotFoundError, match="of type Order"):
        await client.get("not-a-run").result()
    with pytest.raises(ConfigError, match="of type Order"):
        await client.start(desk, "Go.", id="not-a-run")


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["desk"],
        [{"agent": "desk"}],
        [{"agent": "desk", "input": "Go.", "allowed_tool": []}],
        [{"agent": "desk", "input": "Go.", "after": "nope"}],
    ],
)
async def test_a_malformed_start_from_elsewhere_ends_typed(serve, client, args, tmp_path):
    await serve(desk)
    raw = await client.temporal.start_workflow("AgentRun", args=args, id=str(tmp_path), task_queue=client.task_queue)
    assert (await raw.result())["error"]["category"] == "invalid_config"
    assert (await client.get(raw.id).status()).ending == "invalid_config"


async def test_a_run_is_started_steered_approved_and_read_with_the_bare_temporal_cli(serve, client, provider):
    async def temporal(*arguments):
        command = [await find_binary(), "workflow", *arguments, "--workflow-id", "bare", "--output", "json"]
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        assert process.returncode == 0
        return output

    provider.script(call("pay", cents=3), DONE)
    await serve(desk)
    start = ["start", "--type", "AgentRun", "--task-queue", client.task_queue]
    await temporal(*start, "--input", '{"agent": "desk", "input": "Go."}')
    await seen(client.get("bare"), "asked")
    [pending] = json.loads(await temporal("query", "--type", "pending"))["queryResult"][0]["items"]
    assert f'Signal `approve` or `deny` with `\\"{pending["id"]}\\"`' in (await temporal("metadata")).decode()
    await temporal("signal", "--name", "steer", "--input", '"Be brief."')
    await temporal("signal", "--name", "approve", "--input", json.dumps({"id": pending["id"], "by": "ops"}))
    result = json.loads(await temporal("result"))["result"]
    assert (result["parsed"], result["error"]) == ({"cents": 3}, None)
    assert [entry.text for entry in provider.requests[1].entries[-2:]] == ["paid 3", "Be brief."]


async def test_the_ui_gets_labelled_rows_and_no_markdown_from_a_model(run, client, provider):
    @tool(approval=True)
    def post(text: str) -> None: ...

    provider.script(call("post", text="`\n# Hi ![x](y)"))
    handle = await run(desk.with_(tools=[post]), "**Go** `now`")
    await seen(handle, "asked")
    raw = client.temporal.get_workflow_handle(handle.id)
    metadata = await raw.query("__temporal_workflow_metadata")
    assert {"steer", "approve", "cancel"} < {signal.name for signal in metadata.definition.signal_definitions}
    details = metadata.current_details
    assert details.startswith("**Needs approval**, step 1\n\n- Model calls: 1 of 50")
    assert """- Awaits approval: `post` `{"text":"'\\n# Hi ![x](y)"}`.""" in details
    assert await (await raw.describe()).static_summary() == "desk: `**Go** 'now'`"
    [history] = await histories(client, handle.id)
    labels = [json.loads(e.user_metadata.summary.data) for e in history.events if e.user_metadata.summary.data]
    assert labels[-2:] == ["model: compat/local", "tool: post"]


@pytest.mark.parametrize("registered", [True, False])
async def test_runs_are_listed_with_or_without_search_attributes(client, provider, registered):
    if not registered:
        request = RegisterNamespaceRequest(namespace="plain", workflow_execution_retention_period={"seconds": 86_400})
        await client.temporal.workflow_service.register_namespace(request)
        client = await Client.connect(namespace="plain")
    provider.script(DONE, refusal(), call("pay", cents=1), hang())
    agent = desk.with_(name=f"listed-{registered}")
    async with Worker(client, [agent], drain_timeout=0.1):
        for id in ("good", "refused"):
            await (await client.start(agent, "Go.", id=id)).result()
        await seen(await client.start(agent, "Go.", id="asking"), "asked")
        await seen(await client.start(agent, "Go.", id="killed"), "model_started")
        await client.temporal.get_workflow_handle("killed").terminate()
    wanted = {
        (None, None): {"good", "refused", "asking", "killed"},
        ("needs_approval", None): {"asking"},
        ("ended", None): {"good", "refused", "killed"},
        (None, "refused"): {"refused"},
        (None, "terminated"): {"killed"},
    }
    async with asyncio.timeout(60):  # The index follows a moment later.
        for (state, ending), ids in wanted.items():
            while {run.id async for run in client.list(agent=agent.name, state=state, ending=ending)} != ids:
                await asyncio.sleep(0.1)
    indexed = (await client.temporal.get_workflow_handle("good").describe()).search_attributes
    assert indexed.get("EndstopEnding") == (["success"] if registered else None)


async def test_a_key_is_nowhere_in_history_or_events(run, client, provider):
    provider.script(http_error(401, f"Incorrect API key provided: {KEY}"))
    handle = await run(desk)
    assert (await handle.result()).ending == "llm_permanent_error"
    [history] = await histories(client, handle.id)
    assert KEY.encode() not in b"".join(event.SerializeToString() for event in history.events)
    assert KEY not in str(await journal(handle))


async def test_a_worker_keeps_to_its_limit_of_model_calls(serve, client, provider):
    provider.script(gated(gate := threading.Event(), DONE), DONE)
    await serve(desk, max_concurrent_model_calls=1, model_calls_per_second=50)
    runs = [await client.start(desk, "Go.") for _ in range(2)]
    await asyncio.gather(provider.until(requests=1), *(seen(run, "model_started") for run in runs))
    await asyncio.sleep(0.5)
    assert len(provider.requests) == 1
    gate.set()
    assert [(await run.result()).ending for run in runs] == ["success"] * 2


async def test_cancelling_run_agent_cancels_its_run(client, provider):
    provider.script(hang())
    task = asyncio.create_task(run_agent(desk, "Go.", id="abandoned"))
    await provider.until(requests=1)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (await client.get("abandoned").result()).ending == "cancelled"


async def test_an_unreachable_server_is_an_error_and_not_a_local_one(monkeypatch, unused_tcp_port, tmp_path):
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{unused_tcp_port}")
    with pytest.raises(ServerError, match="TEMPORAL_ADDRESS"):
        await run_agent(desk, "Go.")
    assert not (tmp_path / "endstop-home").exists()


def test_run_agent_sync_needs_no_event_loop(client, provider):
    provider.script(call("look"), DONE)
    assert run_agent_sync(desk, "Go.").parsed == Total(cents=3)


async def test_the_sync_client_controls_a_run_from_a_thread(serve, provider):
    def view():
        run = SyncClient.connect().start("desk", "Go.", output_schema=Total)
        asked = next(event for event in run.events() if event.type == "asked")
        with pytest.raises(TimeoutError):
            run.result(timeout=0.05)
        run.approve(asked.pending.id)
        return run.result()

    provider.script(call("pay", cents=3), say("Paid."), DONE)
    await serve(desk)
    assert (await asyncio.to_thread(view)).parsed == Total(cents=3)
