"""A drain, or a worker that lacks the code, is no failure."""

import asyncio
import uuid

import pytest
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.service import RPCError
from temporalio.worker import Worker as TemporalWorker
from temporalio.worker import WorkerDeploymentConfig

from endstop import AgentConfig, Allow, Client, EndstopPlugin, Worker, tool
from endstop.testing import ScriptedModel
from endstop.testing import call as scripted_call
from endstop.workflows import forget
from tests.support.calls import until
from tests.support.provider import call, say
from tests.support.runs import happened, item_id, journal, seen, statuses
from tests.workflows import durable_agents

MODEL = "compat/local"


@tool
def added() -> str:
    return "new"


def respond(request):
    return call("submit_output", value=1) if request.turns else call("added")


NEW = AgentConfig(name="desk", model=MODEL, tools=[added], output_schema=int, accept=lambda answer, _: answer == 1)
OLD = {
    "agent": AgentConfig(name="other", model=MODEL),
    "tool, terminal and accept": AgentConfig(name="desk", model=MODEL),
}


@pytest.mark.parametrize("lacking", OLD)
async def test_a_rolling_deploy_adds_code(serve, client, provider, lacking):
    provider.respond = respond
    await serve(OLD[lacking], wait_for_code=120)
    runs = [await client.start(NEW, "Go.") for _ in range(10)]
    await happened(client, runs[-1].id, "activity_task_completed")
    async with Worker(await Client.connect(), [NEW]):
        assert [(await run.result()).parsed for run in runs] == [1] * 10
    assert [await statuses(run) for run in runs] == [["ok", "ok"]] * 10
    assert len(provider.requests) == 20


async def test_code_that_no_worker_has_is_looked_for_only_so_long(serve, client):
    await serve(OLD["agent"], wait_for_code=0.5)
    result = await (await client.start("desk", "Go.")).result()
    assert (result.ending, "no agent named 'desk'" in result.error.message) == ("invalid_config", True)


async def test_a_removed_tool_is_looked_for_once(serve, client, provider):
    provider.script(call("ask_user", question="Sure?"), call("note"), call("note"), say("Done."))
    async with Worker(client, [durable_agents.agent]):
        run = await client.start("durable", "Go.")
        await seen(run, "asked")
    await serve(AgentConfig(name="durable", model=MODEL), wait_for_code=0.01)
    await run.answer(await item_id(run, "call_1"), "Yes.")
    await run.result()
    assert await statuses(run) == ["ok", "unknown_tool", "unknown_tool"]
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    outcomes = [event.activity_task_completed_event_attributes.result.payloads for event in history.events]
    assert sum(b"handed_back" in payloads[0].data for payloads in outcomes if payloads) == 2


async def test_a_run_that_looks_for_its_code_can_be_cancelled(serve, client):
    await serve(OLD["agent"], wait_for_code=600)
    run = await client.start("desk", "Go.")
    await happened(client, run.id, "activity_task_completed")
    await run.cancel()
    assert (await run.result()).ending == "cancelled"


async def test_an_idempotent_tool_outlasts_many_graceful_restarts(serve, client, provider, log, release):
    provider.script(call("look"), say("Done."))
    run = await client.start("durable", "Go.")
    for restart in range(1, 5):
        async with Worker(client, [durable_agents.agent], drain_timeout=0.01):
            await until(lambda restart=restart: len(log("look")) == restart)
    release()
    await serve(durable_agents.agent)
    await run.result()
    assert (await statuses(run), len(set(log("look")))) == (["ok"], 1)


async def test_a_drain_before_the_handler_begins_sends_the_call_on(serve, client, provider, log):
    ruling = []

    async def policy(call, context):
        ruling.append(call)
        await (asyncio.Future() if len(ruling) == 1 else asyncio.sleep(0))
        return Allow()

    provider.script(call("note"), say("Done."))
    agent = durable_agents.agent.with_(policy=policy)
    async with Worker(client, [agent], drain_timeout=0.01):
        run = await client.start(agent, "Go.")
        await until(lambda: ruling)
    await serve(agent)
    await run.result()
    assert (await statuses(run), len(log("note"))) == (["ok"], 1)
    assert [event.attempt for event in await journal(run, "tool_started")] == [1]


@pytest.mark.parametrize("default", [VersioningBehavior.UNSPECIFIED, VersioningBehavior.PINNED])
@pytest.mark.parametrize("kind", ["plugin", "ours"])
async def test_a_versioned_worker_serves_runs(client, provider, kind, default):
    provider.respond = respond
    version = WorkerDeploymentVersion(deployment_name=uuid.uuid4().hex, build_id="one")
    config = WorkerDeploymentConfig(version=version, use_worker_versioning=True, default_versioning_behavior=default)
    if kind == "ours":
        worker = Worker(client, [NEW], deployment_config=config)
    else:
        plugins = [EndstopPlugin([NEW])]
        worker = TemporalWorker(
            client.temporal, task_queue=client.task_queue, plugins=plugins, deployment_config=config
        )
    request = SetWorkerDeploymentCurrentVersionRequest(
        namespace="default", deployment_name=version.deployment_name, build_id="one", identity="test"
    )
    async with worker:
        while True:  # The server knows a version only once its worker has polled.
            try:
                await client.temporal.workflow_service.set_worker_deployment_current_version(request)
                break
            except RPCError:
                await asyncio.sleep(0.1)
        run = await client.start(NEW, "Go.")
        assert ((await run.result()).parsed, await statuses(run)) == (1, ["ok", "ok"])
        forgotten = await client.temporal.execute_workflow(
            forget.WORKFLOW, {"key": NEW.name}, id=f"forget-{run.id}", task_queue=client.task_queue
        )
        assert forgotten["count"] == 0
    described = await client.temporal.get_workflow_handle(run.id).describe()
    assert described.raw_info.versioning_info.behavior == (default or VersioningBehavior.AUTO_UPGRADE)


async def test_whoever_approved_a_call_is_told_that_a_deploy_has_removed_its_tool(serve, client):
    @tool(approval=True)
    def refund() -> str:
        raise AssertionError("It was removed.")

    agent = AgentConfig(name="desk", model=ScriptedModel(scripted_call("refund"), "Done.").name, tools=[refund])
    async with Worker(client, [agent]):
        run = await client.start("desk", "Go.")
        item = (await seen(run, "asked")).pending
    await serve(AgentConfig(name="desk", model=agent.model))
    await run.approve(item.id, by="ann")
    unused = await seen(run, "approval_unused")
    assert (unused.id, unused.by, "This tool has been removed." in unused.reason) == (item.id, "ann", True)
