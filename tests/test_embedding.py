"""Endstop inside a team's own worker. The example of an order workflow has the sandbox and a codec."""

import asyncio

import pytest
from temporalio import workflow
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import CancelledError
from temporalio.worker import Interceptor, Worker, WorkflowInboundInterceptor

from endstop import AgentConfig, EndstopPlugin, ask_user, run_as_child
from tests.support.provider import call, hang, say
from tests.support.runs import histories, journal, seen

desk = AgentConfig(name="desk", model="compat/local", tools=[ask_user])


@workflow.defn(sandboxed=False)
class Ticket:
    @workflow.run
    async def run(self, id: str) -> str:
        return (await run_as_child(desk, "Go.", id=id)).ending


class Stamping(Interceptor):
    """It adds a command to every workflow, which a replay without it can't match."""

    def workflow_interceptor_class(self, input):
        class Stamp(WorkflowInboundInterceptor):
            async def execute_workflow(self, input):
                workflow.upsert_memo({"team": "shop"})
                return await super().execute_workflow(input)

        return Stamp


@pytest.fixture
async def ticket(client, provider):
    plugins = [EndstopPlugin([desk], heartbeat_timeout=30)]
    options = {"task_queue": client.task_queue}
    async with Worker(client.temporal, workflows=[Ticket], plugins=plugins, interceptors=[Stamping()], **options):
        yield lambda id, child: client.temporal.start_workflow(Ticket.run, child, id=id, **options)


async def test_a_used_id_runs_nothing_and_a_teams_interceptor_hinders_no_read(ticket, client, provider):
    provider.script(say("One."), say("Two."))
    assert await (await ticket("parent-1", "child-1")).result() == "success"
    with pytest.raises(WorkflowFailureError) as again:
        await (await ticket("parent-2", "child-1")).result()
    assert "already started" in str(again.value.cause)
    assert (await journal(client.get("child-1")))[-1].ending == "success"
    await (await client.start(desk, "More.", after="child-1")).result()
    assert [request.turns for request in provider.requests] == [0, 1]


async def test_cancelling_the_parent_cancels_the_run_and_the_parent(ticket, client, provider):
    provider.script(hang())
    parent = await ticket("parent-3", "child-3")
    await provider.until(requests=1)
    await parent.cancel()
    with pytest.raises(WorkflowFailureError) as ended:
        await parent.result()
    assert isinstance(ended.value.cause, CancelledError)
    assert (await client.get("child-3").result()).ending == "cancelled"


async def test_a_wait_for_a_result_outlasts_a_reset(run, client, provider):
    provider.script(call("ask_user", question="Sure?"), say("After the reset."))
    handle = await run(desk)
    await seen(handle, "asked")
    waiting = asyncio.create_task(handle.result())
    [history] = await histories(client, handle.id)
    tasks = [e.event_id for e in history.events if e.HasField("workflow_task_completed_event_attributes")]
    await client.temporal.workflow_service.reset_workflow_execution(
        ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            workflow_task_finish_event_id=tasks[-1],
            request_id="reset",
        )
    )
    await handle.answer((await seen(handle, "asked")).pending.id, "Yes.")
    assert (await waiting).parsed == "After the reset."
