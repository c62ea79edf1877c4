import asyncio
import secrets
import threading

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.query.v1 import WorkflowQuery
from temporalio.api.workflowservice.v1 import QueryWorkflowRequest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

from endstop import Client
from endstop.models import register_adapter
from endstop.models.routing import resolve
from tests.support.runs import has_heartbeat, histories, journal, seen

PROMPT, TOOL_RESULT, STREAMED = "arrived cracked", "Milk jug", "thinking aloud"
QUERIES = ("status", "pending", "events", "transcript", "spec")


class Held:
    """The desk's script, but held in mid-stream once it has read the order."""

    signs_prefix = False

    def __init__(self):
        self.is_held, self.release = threading.Event(), threading.Event()

    async def generate(self, request, stream):
        if len(request.messages) > 1 and not self.release.is_set():
            stream.write(STREAMED)
            self.is_held.set()
            while not self.release.is_set():
                await asyncio.sleep(0.02)
        return await resolve("scripted/desk")[0].generate(request, stream)


async def on_the_server(client, id):
    """Every byte that the server holds of a workflow: history, memo, summary and heartbeat details."""
    description = await client.temporal.get_workflow_handle(id).describe()
    events = [event for history in await histories(client, id) for event in history.events]
    return b"".join(each.SerializeToString() for each in (description.raw_description, *events))


async def query_reply(client, id, name):
    request = QueryWorkflowRequest(
        namespace="default", execution=WorkflowExecution(workflow_id=id), query=WorkflowQuery(query_type=name)
    )
    return (await client.temporal.workflow_service.query_workflow(request)).query_result.SerializeToString()


def readable(data):
    return {text for text in (PROMPT, TOOL_RESULT, STREAMED) if text.encode() in data}


@pytest.mark.parametrize(
    ("converter", "is_encrypted"),
    [(DataConverter.default, True), (pydantic_data_converter, True), (DataConverter.default, False)],
    ids=["default", "pydantic", "without the codec the same search finds everything"],
)
async def test_only_a_client_with_the_key_reads_a_run(example, client, monkeypatch, converter, is_encrypted):
    orders, refund_desk = example("order_workflow"), example("refund_desk")
    register_adapter("held", model := Held())
    for module in (orders, refund_desk):
        monkeypatch.setattr(module, "desk", module.desk.with_(model="held/desk"))
    monkeypatch.setenv("PAYLOAD_KEY", secrets.token_hex(32))
    team = await Client.connect(data_converter=orders.encrypted(converter) if is_encrypted else converter)
    id = client.task_queue
    run = team.get(f"{id}-desk", refund_desk.desk)

    async with orders.team_worker(team.temporal, task_queue=id):
        claim = orders.Claim(customer="c7", message=f"The jug from order 1043 {PROMPT}.")
        order = await team.temporal.start_workflow(orders.OrderClaim.run, claim, id=id, task_queue=id)
        try:
            while not model.is_held.is_set():
                await asyncio.sleep(0.02)
            assert (await seen(run, "text_delta")).text == STREAMED
            while not await has_heartbeat(client, run):  # The text reaches the server only with the first heartbeat.
                await asyncio.sleep(0.1)
            stored = await on_the_server(client, run.id)
            replies = [await query_reply(client, run.id, name) for name in (*QUERIES, "__temporal_workflow_metadata")]
            assert TOOL_RESULT in (await run.transcript())[-1].text
        finally:
            model.release.set()
        outcome = await order.result()

    stored += await on_the_server(client, id) + await on_the_server(client, run.id)
    if is_encrypted:
        assert not readable(stored) and not readable(b"".join(replies))
        assert all(b"binary/encrypted" in reply for reply in replies)
    else:
        assert readable(stored) == {PROMPT, TOOL_RESULT, STREAMED}
        assert readable(b"".join(replies)) == {PROMPT, TOOL_RESULT}

    # The worker is gone now.
    assert outcome.refund == orders.Refund("1043", 1800)
    assert isinstance((await run.result()).parsed, refund_desk.RefundRequest)
    assert PROMPT in (await run.transcript())[0].text
    assert any(TOOL_RESULT in event.result.content for event in await journal(run, "tool_ended"))


def test_a_missing_key_names_its_variable(example, monkeypatch):
    monkeypatch.delenv("PAYLOAD_KEY", raising=False)
    with pytest.raises(SystemExit, match="PAYLOAD_KEY"):
        example("encryption").encrypted()
