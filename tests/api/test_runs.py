"""Each route's own job, for a caller that may do everything."""

import asyncio
import base64
import secrets
from datetime import UTC, datetime
from pathlib import Path

import pytest
from fastapi import FastAPI

from endstop import Client, Worker
from endstop.api import Principal, create_app
from endstop.api.principal import RIGHTS
from tests.api import agents
from tests.api.agents import inline, png
from tests.api.harness import TOKEN, Http, by_table, eventually, path_of, running


async def test_a_run_is_followed_steered_approved_and_undone(api, desk, own):
    http = (served := api()).caller()
    id = await http.start(input="refund", id=own, labels={"case": own})
    asked = await http.until(id, "asked")
    item = asked["pending"]["id"]
    run = await http.ok("GET", path_of(id))
    assert (run["summary"]["labels"], run["pending"][0]["id"], run["result"]) == ({"case": own}, item, None)
    waiting = await http.get(path_of(id, "/result"), params={"wait": 0.05})
    assert (waiting.status_code, waiting.json()["state"]) == (202, "needs_approval")

    approver = served.caller("approver")
    inbox = await eventually(lambda: approver.ok("GET", f"/v1/pending?label=case={own}"), lambda got: got["items"])
    assert [(each["run_id"], each["id"]) for each in inbox["items"]] == [(id, item)]
    for control in ("pause", "resume"):
        assert await http.control(id, control) == {"id": id}
    await http.ok("POST", path_of(id, "/steer"), {"text": "Be brief.", "id": "s1"})
    assert (await http.post(path_of(id, "/steer"), json={"text": "Be brief.", "id": "s1"})).status_code == 202
    assert (await http.post(path_of(id, "/steer"), json={"text": "Be long.", "id": "s1"})).status_code == 409
    await http.control(id, "deliver", key="job", payload={"rows": 3})
    for control, body, status in [
        ("approve", {"id": item, "argumnets": {}}, 422),
        ("approve", {"id": item, "arguments": {"amount": "lots"}}, 409),
        ("deny", {"id": "unknown"}, 409),
        ("steer", {"text": " "}, 422),
        ("steer", {}, 422),
        ("pause", {"for": 3}, 422),
        ("undo", {}, 409),
        ("undo", {"retry_failed": True}, 409),
        ("undo", {"retry_failed": "no"}, 422),
        ("close", {}, 409),
    ]:
        assert (await http.post(path_of(id, f"/{control}"), json=body)).status_code == status, body
    assert await approver.control(id, "approve", id=item, arguments={"amount": 3}) == {"id": id, "is_settled": True}

    assert (await http.result(id))["parsed"] == "You said: Be brief."
    assert (await http.ok("GET", path_of(id)))["result"] == await http.result(id)
    first = await http.ok("GET", path_of(id, f"/journal?limit={asked['cursor']}"))
    async with http.events(id, after=asked["sse_id"]) as stream:
        rest = [event async for event in stream]
    assert first["more"] and [each["cursor"] for each in first["events"] + rest] == [*range(1, rest[-1]["sse_id"] + 1)]
    kinds = {each["type"]: each for each in rest}
    assert {"paused", "resumed", "steered", "delivered"} < kinds.keys() and kinds["decided"]["by"] == "dana"
    assert (await http.get(path_of(id, f"/events?after={rest[-1]['sse_id']}"))).status_code == 204
    assert (await http.post(path_of(id, "/steer"), json={"text": "Late."})).json()["code"] == "conflict"
    assert (await http.ok("GET", path_of(id, "/transcript")))["messages"][2]["content"].endswith("Refunded 3.")

    assert await http.control(id, "undo") == {"id": id, "undo_id": f"{id}/undo"}
    await http.result(f"{id}/undo")
    assert [each["state"] for each in (await http.ok("GET", path_of(id, "/effects")))["effects"]] == ["undone"]


async def test_a_cancelled_run_is_retried_forked_and_listed(api, desk, own):
    http, began = (served := api(agents=["spare"])).caller(), datetime.now(UTC).isoformat()
    variant = {"instructions": "Be kind.", "budget": {"max_llm_calls": 7}}
    id = await http.start(input="question", labels={"case": own}, variant=variant, priority=1)
    started = await http.until(id, "run_started")
    assert (started["instructions"], started["budget"]["max_llm_calls"]) == ("Be kind.", 7)
    await http.until(id, "asked")
    await http.control(id, "cancel")
    assert (await http.result(id))["error"]["category"] == "cancelled"

    fork = (await http.control(id, "fork", id=f"{own}-fork", live_tools=True, instructions="Be quick."))["id"]
    item = (await http.until(fork, "asked"))["pending"]["id"]
    await served.caller("approver").control(fork, "answer", id=item, text="Order 7.", by="the boss")
    assert (await http.until(fork, "decided"))["by"] == "the boss (through dana)"
    assert "Order 7." in (await http.result(fork))["parsed"]
    retry = (await http.control(id, "retry", budget={"max_llm_calls": 3}))["id"]
    assert retry == f"{id}/retry" and (await http.result(retry))["error"] is None

    query = {"label": f"case={own}", "since": began, "state": "ended"}
    await eventually(lambda: http.ok("GET", "/v1/runs", params=query), lambda got: len(got["runs"]) == 3)
    page = await http.ok("GET", "/v1/runs", params=query | {"limit": 2})
    last = await http.ok("GET", "/v1/runs", params=query | {"cursor": page["next"]})
    assert ({each["id"] for each in page["runs"] + last["runs"]}, last["next"]) == ({id, fork, retry}, None)
    [row] = (await http.ok("GET", "/v1/usage", params=query | {"by": "case"}))["rows"]
    assert (row["group"], row["endings"]) == (own, {"success": 2, "cancelled": 1})
    assert {"desk", "spare"} <= set((await http.ok("GET", "/v1/agents"))["agents"])
    for bad in ("labels=a=b", "label=a", "label=a=1&label=a=2", "since=2026-01-01T00:00", "cursor=x", "limit=0"):
        assert (await http.get(f"/v1/runs?{bad}")).status_code == 422, bad


async def test_starts_and_messages_are_idempotent_across_replicas(api, desk, own):
    replicas = [api(), api()]
    for token in (TOKEN, "acme"):
        one, other = callers = [each.caller(token) for each in replicas]
        ids = await asyncio.gather(*(each.start(input="Hello.", id=own) for each in callers * 2))
        assert len(set(ids)) == 1 and (await one.result(own))["usage"]["llm_calls"] == 1
        assert await other.start(input="Something else.", id=own) == ids[0]

        path, message = f"/v1/conversations/{own}%2Fchat/messages", {"agent": "desk", "input": "One.", "id": "m1"}
        sent = await asyncio.gather(*(each.ok("POST", path, message) for each in callers * 2))
        chat = sent[0]["run_id"]
        assert sent == [{"id": "m1", "run_id": chat}] * 4
        async with one.events(chat) as stream:
            assert (await other.result(chat, message="m1"))["parsed"] == "You said: One."
            await other.ok("POST", path, message | {"input": "Two.", "id": "m2"})
            await other.control(chat, "close")
            assert [each["ids"] async for each in stream if each["type"] == "turn_ended"] == [["m1"], ["m2"]]
        assert (await one.post(path, json=message | {"id": "m3"})).status_code == 409


async def test_awkward_ids_route_to_their_own_runs_also_under_a_prefix(desk, own):
    (outer := FastAPI()).mount("/team/agents", create_app(token=TOKEN))
    ids = [own + end for end in ("", "/result", "%2Fresult", "%", "/../x", " é?#&+", "/", "%25")]
    with running(outer) as url:
        async with Http(f"{url}/team/agents") as http:
            assert [await http.start(id=id, labels={"id": id}) for id in ids] == ids
            assert [(await http.result(id))["run_id"] for id in ids] == ids
            runs = await asyncio.gather(*(http.ok("GET", path_of(id)) for id in ids))
            assert [run["summary"]["labels"]["id"] for run in runs] == ids
            assert (await http.get(path_of("a\nb"))).status_code == 404
            assert "%2F" in (await http.get(f"/v1/runs/{own}/call_1")).json()["detail"]
            assert (await http.post("/v1/runs", json={"agent": "desk", "input": "Go.", "id": ".."})).status_code == 422
            assert (await http.ok("GET", "/v1/openapi.json"))["servers"] == [{"url": "/team/agents"}]
        async with Http(f"{url}/team/agents", None) as browser:
            assert (await browser.get("/v1/me")).status_code == 401
            await browser.post("/v1/session", json={"token": TOKEN})
            assert [cookie.path for cookie in browser.cookies.jar] == ["/team/agents/v1"]
            assert (await browser.ok("GET", "/v1/me"))["name"] == "operator"


async def test_files_stay_out_of_history_and_are_served_only_as_their_runs_own(api, desk, client, tmp_path):
    http = api().caller()
    id = await http.start(input=["draw", {"order": 7}, inline(png(), '../é"\r\n.html')])
    other = await http.start(input="dump")
    await asyncio.gather(http.result(id), http.result(other))
    history = await client.temporal.get_workflow_handle(id).fetch_history()
    assert base64.b64encode(png()) not in b"".join(event.SerializeToString() for event in history.events)

    task, _, drawn, _ = (await http.ok("GET", path_of(id, "/transcript")))["messages"]
    assert '{"order":7}' in task["text"]
    given = await http.get(path_of(id, file := f"/files/{task['files'][0]['id']}"))
    assert (given.content, given.headers["content-type"]) == (png(), "image/png")
    assert given.headers["content-disposition"].startswith('inline; filename="_____.html.png"; ')
    assert (await http.get(path_of(id, f"/files/{drawn['files'][0]['id']}"))).content == png("blue")
    key = (await http.until(other, "tool_ended"))["result"]["artifact"]
    text = await http.get(path_of(other, f"/artifacts/{key}"))
    assert len(text.text) == 100_000 and text.headers["content-type"] == "text/plain; charset=utf-8"
    for served in (given, text):
        assert served.headers["x-content-type-options"] == "nosniff"
        assert "sandbox" in served.headers["content-security-policy"]
    for path in (path_of(other, file), path_of(id, f"/artifacts/{key}"), path_of(id, "/files/..%2Fx")):
        assert (await http.get(path)).status_code == 404
    (tmp_path / "artifacts" / key).unlink()
    assert "expired" in (await http.get(path_of(other, f"/artifacts/{key}"))).json()["detail"]

    page = {
        "file": f"data:text/html;base64,{base64.b64encode('<b>Café</b>'.encode('utf-16')).decode()}",
        "name": "a.html",
    }
    await http.result(read := await http.start(input=["draw", page]))
    [document] = (await http.ok("GET", path_of(read, "/transcript")))["messages"][0]["files"]
    served = await http.get(path_of(read, f"/files/{document['id']}"))
    assert (served.text, 'filename="a.html.txt"' in served.headers["content-disposition"]) == ("<b>Café</b>", True)

    (local := tmp_path / "local.png").write_bytes(png())
    for bad, cause in [
        ({"file": str(local)}, "isn't a data URI"),
        ({"file": f"{http.url}/health"}, "isn't a data URI"),
        ({"file": 3}, "malformed"),
        (inline(bytes(100)), "not a PNG"),
    ]:
        refused = await http.post("/v1/runs", json={"agent": "desk", "input": ["Look.", bad]})
        assert refused.status_code == 422 and cause in refused.json()["detail"]


async def test_a_deletion_tells_a_tenant_nothing_of_who_has_the_same_file(api, desk, own):
    served = api(auth=by_table({"ann": Principal("ann", may=RIGHTS, labels={"tenant": own})}))
    ann, operator = served.caller("ann"), served.caller()
    theirs = await operator.start(input=["refund", inline(png())])
    shared, alone = [await ann.start(input=["Look.", inline(png(colour))]) for colour in ("red", "green")]
    await asyncio.gather(ann.result(shared), ann.result(alone), operator.until(theirs, "asked"))
    assert (await operator.delete(path_of(theirs))).status_code == 409

    one, other = await asyncio.gather(*(ann.ok("DELETE", path_of(id)) for id in (shared, alone)))
    assert (one["runs"], one["files"], other["runs"], other["files"]) == ([shared], None, [alone], None)
    told = [[each for each in answer["remains"] if "file" in each] for answer in (one, other)]
    assert told[0] == told[1]
    assert (await operator.ok("DELETE", path_of(theirs, "?force=true")))["files"] == 1
    await eventually(lambda: ann.get(path_of(shared)), lambda got: got.status_code == 404)


async def test_an_encrypted_run_is_served_only_by_a_server_with_its_codec(api, worker_options, monkeypatch):
    plain = api().caller()
    monkeypatch.setenv("PAYLOAD_KEY", secrets.token_hex(32))
    monkeypatch.setenv("ENDSTOP_CODEC", f"{Path(__file__).parents[2] / 'examples' / 'encryption.py'}:encrypted")
    keyed = api(client=None).caller()
    async with Worker(await Client.connect(), [agents.desk()], **worker_options):
        id = await keyed.start(input=["question", inline(png())])
        file = (await keyed.until(id, "run_started"))["files"][0]["id"]
        assert (await keyed.get(path_of(id, f"/files/{file}"))).content == png()
        for rest in ("", "/events", "/journal", f"/files/{file}"):
            refused = await plain.get(path_of(id, rest))
            assert refused.status_code == 422 and "ENDSTOP_CODEC" in refused.json()["detail"]


@pytest.mark.parametrize(("operators", "callers"), [(0.2, None), (None, 0.2), (0.2, 86_400), (86_400, 0.2)])
async def test_a_conversation_closes_after_the_shorter_idle_time(api, desk, client, own, operators, callers):
    message = {"agent": "desk", "input": "Hello.", "close_after": callers}
    await api(close_after=operators).caller().ok("POST", f"/v1/conversations/{own}/messages", message)
    async with asyncio.timeout(60):
        assert (await client.get(own).result()).ending == "success"
