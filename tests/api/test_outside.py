"""A customer sees only the outside of a run, whichever route it calls."""

import asyncio
import threading
from urllib.parse import quote

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, ConfigError, File, ServerError, ToolContext, WaitFor, ask_user, tool
from endstop.api import Principal, outside
from endstop.api.access import Caller
from endstop.api.outside import View
from endstop.artifacts import open_store
from endstop.models import ModelError
from endstop.models.routing import resolve
from endstop.records import events as on
from endstop.records.result import RunStatus
from endstop.testing import ScriptedModel, call
from tests.api import planting
from tests.api.agents import inline, png
from tests.api.harness import by_table, eventually, path_of
from tests.api.planting import MARKERS
from tests.api.test_access import OPEN, ROUTES, routes_of
from tests.console.agents import MODEL, PLANS
from tests.upgrades.test_histories import load, replayed


def shop():
    """Each thing of its inside that a user's code can name is named INSIDE-something."""

    @tool(name="INSIDE-lookup", read_only=True)
    def look_up(query: str) -> list[str | File]:
        return ["INSIDE-result " * 9_000, File(data=png("blue"), name="INSIDE-file.png")]

    @tool
    def crash() -> str:
        raise RuntimeError("INSIDE-exception")

    @tool(approval=True)
    def refund(note: str) -> str:
        return "INSIDE-refunded"

    @tool
    def ship() -> WaitFor:
        return WaitFor("INSIDE-key")

    def hook(record):
        raise RuntimeError("INSIDE-warning")

    plans = {
        "Work.": [
            [
                "One moment.",
                call("INSIDE-lookup", query="INSIDE-argument"),
                call("crash"),
                call("INSIDE-clerk", task="INSIDE-task"),
            ],
            call("transfer_to_INSIDE-billing"),
            "All done.",
        ],
        "INSIDE-task": ["INSIDE-clerks-answer"],
        "Refund.": [
            [
                call("refund", note="INSIDE-denied"),
                call("refund", note="INSIDE-open"),
                call("ask_user", question="Which order?"),
                call("ship"),
            ],
            "Refunded.",
        ],
        "Break.": [ModelError("permanent", "INSIDE-provider")],
    }

    def reply(request):
        at = max(at for at, each in enumerate(request.messages) if getattr(each, "origin", "") == "task")
        plan = plans.get(request.messages[at].text.partition("\n")[0], ["Hello."])
        return plan[min(sum(each.role == "assistant" for each in request.messages[at:]), len(plan) - 1)]

    model = ScriptedModel(reply, name="INSIDE-model").name
    clerk, billing = (AgentConfig(name=f"INSIDE-{name}", model=model) for name in ("clerk", "billing"))
    tools = [look_up, crash, refund, ship, ask_user, clerk.as_tool(description="Delegate.")]
    return AgentConfig(
        name="desk", model=model, instructions="INSIDE-instructions", tools=tools, handoffs=[billing], hooks=[hook]
    )


REAL = set(
    MARKERS.findall("""
        INSIDE-instructions INSIDE-model INSIDE-provider INSIDE-warning INSIDE-offered INSIDE-rehearsal
        INSIDE-lookup INSIDE-argument INSIDE-result INSIDE-file.png INSIDE-exception INSIDE-key
        INSIDE-clerk INSIDE-task INSIDE-clerks-answer INSIDE-billing
        INSIDE-denied INSIDE-open INSIDE-reason INSIDE-decider INSIDE-steering
    """)
)


class Sweep:
    """Calls routes on some runs, and gathers the markers in all that comes back."""

    def __init__(self, routes, ids, keys, items, thread):
        self.routes, self.ids, self.keys, self.items, self.thread = routes, ids, keys, items, thread
        # With hundreds queued in its pool, a client may be so slow to send that the server hangs up.
        self.at_once = asyncio.Semaphore(16)

    async def markers(self, http, wanted=lambda route: True):
        found = set()
        # Reading comes first, since the rest changes the runs.
        for method in ("GET", "POST", "DELETE"):
            routes = [each for each in self.routes if each.startswith(method) and wanted(each)]
            asked = [(route, *each) for route in routes for each in self.requests(route)]
            for said in await asyncio.gather(*(self.ask(http, *each) for each in asked)):
                found |= {each.rstrip(".") for each in MARKERS.findall(said)}
        return found

    def requests(self, route):
        body = None if route in OPEN else ROUTES[route][1]
        if "ag-ui" in route:
            message = {"role": "user", "content": "Known already."}
            bodies = [body | {"threadId": self.thread, "messages": [message | {"id": id}]} for id in "012"]
        else:
            bodies = [body | {"id": item} for item in self.items] if body and "id" in body else [body]
        path = route.split()[1]
        paths = {
            path.format(id=quote(id, safe=""), file_id=key, key=key, agent="desk", name="main.js")
            for id in self.ids
            for key in self.keys
        }
        if route.endswith("/result"):
            paths |= {f"{path_of(self.thread, '/result')}?message={id}" for id in "012"}
        return [(path, body) for path in paths for body in bodies]

    async def ask(self, http, route, path, body):
        async with self.at_once:
            response = await http.request(route.split()[0], path, json=body)
        assert response.status_code < 500 and "The server failed" not in response.text, (path, response.text)
        return f"{response.headers.raw} {response.text}"


async def test_no_route_shows_a_customer_a_marker_from_any_inside_field(api, serve, client, own, monkeypatch):
    await serve(shop())
    labels = {"customer": own}
    principals = {
        "customer": Principal("c7", labels=labels),
        "keyholder": Principal("c7", may=["read", "start", "control", "delete"], labels=labels),
        "inspector": Principal("sam", may=["read", "inspect"], labels=labels),
    }
    served = api(auth=by_table(principals), agents=["INSIDE-offered"], max_stream_duration=60, max_streams=5_000)
    customer, keyholder, inspector = map(served.caller, principals)

    done, broken, waiting = [await customer.start(input=text) for text in ("Work.", "Break.", "Refund.")]
    for id, text in enumerate(("Break.", "Work.")):
        message = {"agent": "desk", "input": text, "id": str(id)}
        thread = (await customer.ok("POST", f"/v1/conversations/{own}/messages", message))["run_id"]
    await customer.ok("POST", f"/v1/conversations/{own}/messages", message | {"input": "Hi.", "id": "2"})
    await asyncio.gather(customer.result(done), customer.result(broken), customer.result(thread, message="2"))
    await client.conversation(thread, "desk").close()
    items = await eventually(client.get(waiting).pending, lambda items: len(items) == 3)
    [denied] = [item for item in items if item.arguments.get("note") == "INSIDE-denied"]
    await client.get(waiting).deny(denied.id, "INSIDE-reason", by="INSIDE-decider")
    await client.get(waiting).steer("INSIDE-steering")
    await (rehearsal := await client.get(broken).fork(instructions="INSIDE-rehearsal")).result()
    await client.get(done).undo()
    await eventually(lambda: inspector.ok("GET", "/v1/runs"), lambda got: len(got["runs"]) == 8)
    await eventually(lambda: inspector.ok("GET", "/v1/pending"), lambda got: len(got["items"]) == 2)
    [found] = [each for each in await client.get(done).transcript() if getattr(each, "artifact", None)]

    hidden = [f"{done}/call_3", f"{done}/undo", rehearsal.id]
    ids, keys = [done, broken, waiting, thread, *hidden], [found.artifact, found.files[0].id]
    sweep = Sweep(sorted(routes_of(served.app)), ids, keys, [item.id for item in items], thread)
    for id in hidden:
        assert [(await each.get(path_of(id))).status_code for each in (customer, inspector)] == [404, 200]
    listed = (await customer.ok("GET", "/v1/runs"))["runs"]
    assert {run["id"] for run in listed} == {done, broken, waiting, thread}

    # An open run's stream would never end, so each is read to its last event so far.
    real_events = type(client.get(waiting)).events
    monkeypatch.setattr(
        "endstop.RunHandle.events", lambda run, after=0, follow=True: real_events(run, after, follow=False)
    )

    def reads(route):
        return route.startswith("GET") or "ag-ui" in route

    planting.plant(monkeypatch)
    planted = {marker for each in planting.planted_events() for marker in MARKERS.findall(each.model_dump_json())}
    assert {type(each) for each in planting.planted_events()} == set(planting.EVENT_TYPES)
    planted |= {"INSIDE-RunStatus.model", "INSIDE-AgentResult.output", "INSIDE-Pending.reason"}
    assert await sweep.markers(inspector, reads) >= REAL | planted

    for route, sabotage, leak in [
        ("/events", {on.Warned: ("type", "message")}, "INSIDE-Warned.message"),
        ("/ag-ui/{agent}", {on.ModelFailed: (*outside.EVENT, "message")}, "INSIDE-provider"),
        ("/runs/{id}", {RunStatus: ("waiting_for",)}, "INSIDE-RunStatus.waiting_for"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(outside, "PASSES", outside.PASSES | sabotage)
            assert leak in await sweep.markers(customer, lambda each, route=route: each.endswith(route))
    with monkeypatch.context() as patch:  # A route that forgets the view.
        patch.setattr(Caller, "respond", lambda self, body, status=200: body)
        assert "INSIDE-open" in await sweep.markers(customer, lambda each: each.endswith("/pending"))

    assert await sweep.markers(customer) == set()
    assert await sweep.markers(keyholder, lambda route: not reads(route)) == set()


async def test_a_chat_works_on_the_outside_alone(api, serve, client, own):
    await serve(shop())
    labels = {"customer": own}
    principals = {
        "c7": Principal("c7", labels=labels),
        "dana": Principal("dana", may=["read", "decide"], labels=labels),
    }
    customer, approver = map(api(auth=by_table(principals)).caller, principals)
    path, message = f"/v1/conversations/{own}/messages", {"agent": "desk", "input": ["Refund.", inline(png())]}
    id = (await customer.ok("POST", path, message | {"id": "m1"}))["run_id"]
    run = await eventually(lambda: customer.ok("GET", path_of(own)), lambda got: len(got["pending"]) == 3)
    assert run["status"]["state"] == "needs_approval"
    [question] = [item for item in run["pending"] if item["kind"] == "question"]
    approvals = [item for item in run["pending"] if item != question]
    assert question["arguments"] == {"question": "Which order?"}
    assert [item.keys() for item in approvals] == [{"id", "kind", "expires_at", "decision"}] * 2

    # By default it can answer, and can't decide, deliver or steer.
    item = {"id": approvals[0]["id"]}
    refused = {"approve": item, "deny": item, "answer": item | {"text": "Yes."}, "steer": {"text": "Pay."}}
    refused |= {"deliver": {"key": "INSIDE-key"}, "pause": {}, "retry": {}, "fork": {}, "undo": {}, "close": {}}
    for name, body in refused.items():
        assert (await customer.post(path_of(own, f"/{name}"), json=body)).status_code == 403, name
    await customer.control(own, "answer", id=question["id"], text="Number 9")
    assert (await customer.post(path_of(own, "/deny"), json={"id": question["id"]})).status_code == 409
    await customer.ok("POST", path, message | {"input": ["And this.", inline(png("green"))], "when_busy": "steer"})

    # An approver sees what it decides on, and no more.
    pending = (await approver.ok("GET", path_of(id)))["pending"]
    assert {item["arguments"]["note"] for item in pending} == {"INSIDE-denied", "INSIDE-open"}
    assert pending[0]["tool"] == "refund" and pending[0]["messages"][0].startswith("And this.")
    assert "INSIDE-instructions" not in (await approver.get(path_of(id, "/journal"))).text
    await approver.control(id, "approve", id=approvals[0]["id"])
    await approver.control(id, "deny", id=approvals[1]["id"], reason="INSIDE-reason")
    await client.get(id).deliver("INSIDE-key", "INSIDE-payload")
    result = await customer.result(own, message="m1")
    assert result == {"run_id": id, "parsed": "Refunded.", "error": None, "terminal": None}

    events = (await customer.ok("GET", path_of(own, "/journal")))["events"]
    decided = [(each["decision"], each.get("text")) for each in events if each["type"] == "decided"]
    assert decided == [("answered", "Number 9"), ("approved", None), ("denied", None)]
    files = [file["id"] for each in events for file in each.get("files", ())]
    assert [(await customer.get(path_of(own, f"/files/{file}"))).content for file in files] == [png(), png("green")]
    said = (await customer.ok("GET", path_of(own, "/transcript")))["messages"]
    assert [each["text"].partition("\n")[0] for each in said] == ["Refund.", "And this.", "Refunded."]

    # It stops a turn, and is told how another failed.
    await customer.ok("POST", path, message | {"id": "m2"})
    await customer.until(own, "asked", after=events[-1]["cursor"])
    await customer.control(own, "cancel")
    assert (await customer.result(own, message="m2"))["error"] == {"category": "cancelled"}
    await customer.ok("POST", path, message | {"input": "Break.", "id": "m3"})
    assert (await customer.result(own, message="m3"))["error"] == {"category": "llm_permanent_error"}


async def test_a_customers_transcript_has_each_accepted_answer_and_what_a_retry_kept(api, serve, client):
    class Total(BaseModel):
        cents: int

    @tool
    def look() -> str:
        return "INSIDE-result"

    async def said(id):
        return [each["text"] for each in (await customer.ok("GET", path_of(id, "/transcript")))["messages"]]

    billing = AgentConfig(
        name="billing", model=ScriptedModel("All done.", "All done.", name="billing").name, accept=lambda *_: True
    )
    handing = ["One moment.", call("transfer_to_billing")]
    desk = AgentConfig(name="desk", model=ScriptedModel(handing, handing, name="desk").name, handoffs=[billing])
    script = [["Looking.", call("look")], ModelError("permanent", "No."), call("submit_output", cents=3)]
    sums = AgentConfig(name="sums", model=ScriptedModel(*script, name="sums").name, tools=[look], output_schema=Total)
    await serve(desk, sums)
    customer = api(auth=by_table({"c7": Principal("c7", labels={"customer": client.task_queue})})).caller("c7")

    await customer.result(id := await customer.start(agent="desk", input="Help."))
    assert await said(id) == ["Help.", "One moment.", "All done."]
    await customer.ok("POST", "/v1/conversations/chat/messages", {"agent": "desk", "input": "Help.", "id": "m1"})
    await customer.result("chat", message="m1")
    assert await said("chat") == ["Help.", "One moment.", "All done."]

    await customer.result(id := await customer.start(agent="sums", input="Add."))
    await (retry := await client.get(id).retry()).result()
    assert await said(retry.id) == ["Add.", "Looking.", '{"cents":3}']


async def test_a_stream_resumes_by_its_cursor_and_ends_though_the_last_events_are_inside(api, serve, client):
    await serve(shop())
    customer = api().caller("customer")
    await customer.result(id := await customer.start(input="Work."))
    async with customer.events(id) as stream:
        events = [event async for event in stream]
    assert [each["turn"]["text"] for each in events if "turn" in each] == ["One moment.", "", "All done."]
    async with customer.events(id, after=events[2]["sse_id"]) as stream:
        assert [event async for event in stream] == events[3:]

    # This one's last event is the warning that its hook raised.
    await customer.result(id := await customer.start(input="Hi."))
    last = (await customer.until(id, "run_ended"))["sse_id"]
    assert last < (await client.get(id).status()).cursor
    assert (await customer.get(path_of(id, "/events"), params={"after": last})).status_code == 204


class Verdict(BaseModel):
    reply: str


@pytest.mark.parametrize(
    ("options", "live"),
    [
        ({}, {"text_delta", "answer_delta"}),
        ({"protocol": "json"}, {"answer_delta"}),
        ({"accept": lambda answer, context: True}, set()),
    ],
    ids=["native", "a text protocol", "an answer that is checked first"],
)
async def test_live_text_is_shown_unless_it_is_a_tools_or_a_draft(api, serve, monkeypatch, options, live):
    seen, answer = {"text_delta": threading.Event(), "answer_delta": threading.Event()}, '{"reply": "Yes."}'

    @tool(read_only=True)
    def look(ctx: ToolContext, query: str) -> str:
        ctx.write("INSIDE-output")
        seen["text_delta"].wait(30)
        return "Found."

    looking, answering = (
        ["Looking.", call("look", query="INSIDE-argument")],
        ["So.", call("submit_output", reply="Yes.")],
    )
    if "protocol" in options:
        looking = '{"type": "tool_call", "calls": [{"name": "look", "args": {"query": "INSIDE-argument"}}]}'
        answering = f'{{"type": "final_answer", "output": {answer}}}'
    model = ScriptedModel(looking, answering)
    adapter = type(resolve(model.name)[0])
    generate = adapter.generate

    async def slowly(self, request, stream):
        reply = await generate(self, request, stream)
        if len(model.requests) == 2:
            if reply.turn.calls:
                stream.write_answer("submit_output", reply.turn.calls[0].arguments)
            await asyncio.to_thread(seen["answer_delta"].wait, 30)
        return reply

    monkeypatch.setattr(adapter, "generate", slowly)
    await serve(AgentConfig(name="desk", model=model.name, tools=[look], output_schema=Verdict, **options))
    customer = api().caller("customer")
    id = await customer.start()
    shows = outside.View.shows

    def noting(view, record):
        """Each step goes on once the customer's own stream has been offered its live text."""
        if (isinstance(record, on.TextDelta) and record.call_id) or isinstance(record, on.AnswerDelta):
            seen[record.type].set()
        return shows(view, record)

    monkeypatch.setattr(outside.View, "shows", noting)
    async with customer.events(id) as stream:
        events = [event async for event in stream]
    assert all(each.is_set() for each in seen.values()) and not MARKERS.findall(str(events))
    assert {event["type"] for event in events if event["sse_id"] is None} == live
    texts = [event["turn"]["text"] for event in events if "turn" in event]
    assert texts == (["Looking.", "So."] if "text_delta" in live else ["", ""])
    assert (await customer.result(id))["parsed"] == {"reply": "Yes."}


async def test_a_failure_of_the_server_is_logged_and_not_told(api, desk, monkeypatch, caplog):
    customer, staff = map(api().caller, ("customer", "acme"))
    id = await customer.start(input="question")

    async def fail(*arguments, **options):
        raise ServerError("INSIDE-address is away.")
        yield

    monkeypatch.setattr("endstop.runs.reading.follow.follow", fail)
    for rest in ("/journal", "/events"):
        assert "INSIDE-address" in (await staff.get(path_of(id, rest))).text
        caplog.clear()
        told = (await customer.get(path_of(id, rest))).text
        assert "unavailable" in told and "INSIDE" not in told and "INSIDE-address" in caplog.text


@pytest.mark.parametrize("is_draft", [False, True])
async def test_a_stopped_reply_stays_on_the_outside_unless_it_was_a_draft(api, serve, client, own, is_draft):
    await serve(AgentConfig(name="teller", model=MODEL, accept=(lambda *_: True) if is_draft else None))
    PLANS[own], labels = [["Once upon", threading.Event()]], {"customer": own}
    turn = await client.conversation(own, "teller", labels=labels).send(own)
    async for event in turn.events():
        if isinstance(event, on.TextDelta):
            await turn.cancel()
    assert (await turn.result()).output == "Once upon"

    customer = api(auth=by_table({"c7": Principal("c7", labels=labels)})).caller("c7")
    journal, transcript = [await customer.ok("GET", f"{path_of(own)}/{each}") for each in ("journal", "transcript")]
    assert journal["events"][-1]["result"].get("output") == (None if is_draft else "Once upon")
    assert [each["text"] for each in transcript["messages"]] == ([own] if is_draft else [own, "Once upon"])


async def test_a_customer_is_not_told_how_the_servers_store_is_misconfigured():
    with pytest.raises(ConfigError) as refused:
        open_store("ftp://files")
    assert "ENDSTOP_ARTIFACTS" in View(Principal("sam")).explain(refused.value)
    assert "ENDSTOP_ARTIFACTS" not in View(Principal("c7", labels={"customer": "c7"})).explain(refused.value)


async def test_a_customer_acts_with_no_authority_but_its_own(api, desk, client, own):
    labels = {"customer": own}
    principals = {"c7": Principal("c7", labels=labels, context={"role": "customer"})}
    principals["everywhere"] = Principal("app", context={})
    customer, everywhere = map(api(auth=by_table(principals)).caller, principals)

    # A message that would steer a turn with another's context waits for a turn of its own.
    theirs = client.conversation(own, "desk", labels=labels, context={"role": "admin"})
    turn = await theirs.send("refund")
    [item] = await eventually(turn.pending, bool)
    message = {"agent": "desk", "input": "whose", "id": "mine", "when_busy": "steer"}
    await customer.ok("POST", f"/v1/conversations/{own}/messages", message)
    await turn.deny(item.id)
    assert (await customer.result(own, message="mine"))["parsed"] == '{"role":"customer"}'

    earlier = await client.start("desk", "delegate", labels=labels, context={"role": "admin"})
    [item] = await eventually(earlier.pending, bool)
    below = {"agent": "desk", "input": "whose", "id": f"{earlier.id}/call_1"}
    assert "clerk" not in (await everywhere.post("/v1/runs", json=below)).text
    await earlier.deny(item.id)
    await earlier.result()
    follow_up = {"agent": "desk", "input": "whose", "after": earlier.id}
    assert (await customer.result(await customer.start(**follow_up)))["parsed"] == '{"role":"customer"}'
    assert (await customer.post("/v1/runs", json=follow_up | {"allowed_tools": ["refund"]})).status_code == 403
    assert (await customer.post("/v1/runs", json=follow_up | {"after": below["id"]})).status_code == 404


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
async def test_the_envelopes_of_a_run_that_an_earlier_release_made_stay_inside(release):
    [view] = await replayed("json_protocol", load(release, "json_protocol")["histories"]["json_protocol"])
    customer = outside.View(Principal("c7", labels={"customer": "c7"}))
    assert "final_answer" in "".join(event.turn.text for event in view.journal if isinstance(event, on.ModelReplied))
    assert "final_answer" not in "".join(customer.json(event) for event in view.journal if customer.shows(event))
