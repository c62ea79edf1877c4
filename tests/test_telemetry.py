"""Traces and metrics, as a loopback OTLP receiver gets them from real processes."""

import asyncio
import signal
import socket
import sys
from asyncio.subprocess import PIPE
from collections import Counter

import pytest
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

from endstop import AgentConfig, tool
from tests.support.calls import until
from tests.support.provider import call, http_error, say
from tests.support.runs import histories, seen


@tool(approval=True)
def pay(note: str) -> str:
    from opentelemetry import trace

    with trace.get_tracer("app").start_as_current_span("bank"):
        return "secret result"


helper = AgentConfig(name="helper", model="gpt-6-luna", tools=[pay])
lead = AgentConfig(name="lead", model="compat/local", tools=[helper.as_tool()])


class Receiver:
    def __init__(self):
        self.spans, self.metrics, self.bodies = [], {}, b""

    async def handle(self, request):
        self.bodies += (body := await request.read())
        if request.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        else:
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.metrics |= {each.name: each for scope in resource.scope_metrics for each in scope.metrics}
        return web.Response()


@pytest.fixture
async def receiver(isolated, monkeypatch):
    app, receiver = web.Application(), Receiver()
    app.router.add_post("/v1/{signal}", receiver.handle)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    yield receiver
    await runner.cleanup()


def attributes(item):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in item.attributes}


async def test_one_trace_stays_whole_across_a_kill_and_continue_as_new(receiver, spawn, client, provider):
    busy = http_error(503, retry_after=0)
    provider.script(call("helper", task="Pay."), call("pay", note="secret"), busy, say("Paid."), say("Done."))
    options = {"max_history_events": 1, "heartbeat_timeout": 30}
    worker = await spawn(__name__, **options)
    with TracerProvider().get_tracer("service").start_as_current_span("request") as request:
        run = await client.start("lead", "secret prompt")
    pending = (await seen(run, "asked")).pending
    await until(lambda: len(receiver.spans) == 4)
    await worker.kill()
    worker = await spawn(__name__, **options)
    await run.approve(pending.id)
    result = await run.result()
    assert await worker.kill(signal.SIGTERM) == 0
    assert len(await histories(client, run.id)) > 1

    caller = request.get_span_context()
    assert {span.trace_id.hex() for span in receiver.spans} == {result.trace_id} == {f"{caller.trace_id:032x}"}
    names = {span.span_id: span.name for span in receiver.spans} | {caller.span_id.to_bytes(8): "request"}
    assert Counter((names[span.parent_span_id], span.name) for span in receiver.spans) == {
        ("request", "invoke_agent lead"): 1,
        ("invoke_agent lead", "chat local"): 2,
        ("invoke_agent lead", "authorise helper"): 1,
        ("invoke_agent lead", "execute_tool helper"): 1,
        ("execute_tool helper", "invoke_agent helper"): 1,
        ("invoke_agent helper", "chat gpt-6-luna"): 3,
        ("invoke_agent helper", "authorise pay"): 1,
        ("invoke_agent helper", "execute_tool pay"): 1,
        ("execute_tool pay", "bank"): 1,
    }
    tokens = [attributes(span).get("gen_ai.usage.input_tokens", 0) for span in receiver.spans]
    assert sum(tokens) == result.usage.input_tokens
    assert b"secret" not in receiver.bodies

    runs = [attributes(point) for point in receiver.metrics["endstop.runs"].sum.data_points]
    assert {(each["gen_ai.agent.name"], each["endstop.ending"]) for each in runs} == {
        ("lead", "success"),
        ("helper", "success"),
    }
    assert [point.as_int for point in receiver.metrics["endstop.model.failures"].sum.data_points] == [1]
    assert receiver.metrics["endstop.cost"].sum.data_points[0].as_double > 0
    assert {"gen_ai.client.token.usage", "gen_ai.client.operation.duration"} < receiver.metrics.keys()


async def test_each_turn_has_a_trace_of_its_own_although_no_step_describes_it(receiver, spawn, client, provider):
    provider.respond = lambda request: say("Yes.")
    worker, chat = await spawn(__name__), client.conversation(client.task_queue, "lead")
    turns = [await chat.send(text) for text in ("One.", "Two.")]
    with TracerProvider().get_tracer("service").start_as_current_span("request") as request:
        turns.append(await chat.send("Three."))
    await turns[-1].result()
    assert await worker.kill(signal.SIGTERM) == 0

    traces = [(await turn.result()).trace_id for turn in turns]  # With no worker up, these are a replay's.
    roots = {span.trace_id.hex(): span for span in receiver.spans if span.name == "invoke_agent lead"}
    calls = [span.parent_span_id for span in receiver.spans if span.name == "chat local"]
    assert (list(roots), calls) == (traces, [span.span_id for span in roots.values()])
    assert roots[traces[-1]].parent_span_id == request.get_span_context().span_id.to_bytes(8)
    assert [point.as_int for point in receiver.metrics["endstop.runs"].sum.data_points] == [3]
    [history] = await histories(client, chat.id)
    steps = [event.activity_task_scheduled_event_attributes.activity_type.name for event in history.events]
    assert steps.count("endstop.Prepare") == 1


async def test_a_script_flushes_on_exit_and_records_content_on_request(receiver, client, provider, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    provider.script(say("Paris."))
    script = "from endstop import *; run_agent_sync(AgentConfig(name='a', model='compat/local'), 'Capital?')"
    assert await (await asyncio.create_subprocess_exec(sys.executable, "-c", script)).wait() == 0
    chat, root = receiver.spans
    assert (chat.parent_span_id, root.parent_span_id) == (root.span_id, b"")
    assert "Capital?" in attributes(chat)["gen_ai.input.messages"]
    assert "Paris." in attributes(chat)["gen_ai.output.messages"]
    assert {f"gen_ai.usage.cache_{name}.input_tokens" for name in ("write", "creation")} < attributes(chat).keys()


async def test_a_silent_collector_holds_up_no_run_and_no_exit(client, provider, monkeypatch):
    provider.script(say("Paris."))
    script = "from endstop import *; print(run_agent_sync(AgentConfig(name='a', model='compat/local'), '?').parsed)"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "3600")
        process = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=PIPE, stderr=PIPE)
        out, err = await process.communicate()
    assert (process.returncode, out) == (0, b"Paris.\n")
    assert b"didn't take the last traces and metrics" in err
