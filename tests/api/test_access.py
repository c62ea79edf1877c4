"""Who may do what. The routes are taken from the app, so a new one fails here until it has its row."""

import asyncio
import re
from urllib.parse import quote

import pytest
from fastapi.routing import iter_route_contexts

from endstop import ConfigError
from endstop.api import Principal
from endstop.api.principal import RIGHTS
from tests.api.agents import inline, png
from tests.api.harness import STAFF, by_table, eventually, path_of

OPEN = {"GET /", "GET /console/{name}", "GET /health", "POST /v1/session", "DELETE /v1/session"}
NEW = {"agent": "desk", "input": "Go."}
# The rights that each takes, and a body that it would accept.
ROUTES = {
    "GET /v1/openapi.json": ("", None),
    "GET /v1/me": ("", None),
    **{f"GET /v1/{name}": ("read", None) for name in ("agents", "runs", "pending")},
    **{f"GET /v1/{name}": ("read inspect", None) for name in ("usage", "totals")},
    "GET /v1/notifications/failed": ("read inspect", None),
    "POST /v1/notifications/resend": ("control", {}),
    "GET /v1/quotas": ("read inspect", None),
    "POST /v1/quotas": ("control", {"name": "pace", "max_concurrent_calls": 1}),
    "DELETE /v1/quotas/{name}": ("control", None),
    "POST /v1/runs": ("start", NEW),
    "POST /v1/conversations/{id}/messages": ("start", NEW),
    "POST /v1/ag-ui/{agent}": (
        "read start",
        {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Go."}]},
    ),
    **{f"GET /v1/runs/{{id}}{rest}": ("read", None) for rest in ("", "/result", "/events", "/journal", "/transcript")},
    **{f"GET /v1/runs/{{id}}/{name}": ("read inspect", None) for name in ("effects", "diff", "export")},
    **{f"GET /v1/runs/{{id}}/{name}": ("read inspect", None) for name in ("turns", "relatives")},
    "GET /v1/runs/{id}/files/{file_id}": ("read", None),
    "GET /v1/runs/{id}/artifacts/{key}": ("read inspect", None),
    **{f"POST /v1/runs/{{id}}/{name}": ("control", {}) for name in ("pause", "resume", "undo", "close")},
    "GET /v1/runs/{id}/worker": ("read", None),
    "POST /v1/runs/{id}/cancel": ("control", {}),
    "POST /v1/runs/{id}/steer": ("control", {"text": "Stop."}),
    "POST /v1/runs/{id}/deliver": ("control", {"key": "job"}),
    "POST /v1/runs/{id}/approve": ("decide", {"id": "call_1"}),
    "POST /v1/runs/{id}/deny": ("decide", {"id": "call_1"}),
    "POST /v1/runs/{id}/answer": ("decide", {"id": "call_1", "text": "Yes."}),
    "POST /v1/runs/{id}/retry": ("start control", {}),
    "DELETE /v1/runs/{id}": ("delete", None),
    "POST /v1/runs/{id}/fork": ("start control inspect", {}),
}
# For these, the rights to read and start will do instead.
USERS_TOO = {f"POST /v1/runs/{{id}}/{name}" for name in ("cancel", "deny", "answer")}


def routes_of(app):
    return {f"{how} {each.path_format}" for each in iter_route_contexts(app.routes) for how in each.methods - {"HEAD"}}


def ask(http, route, id, key="0" * 32):
    method, path = route.split()
    path = path.format(id=quote(id, safe=""), file_id=key, key=key, agent="desk", name="pace")
    return http.request(method, path, json=ROUTES[route][1])


async def test_every_route_refuses_no_token_a_wrong_one_a_missing_right_and_another_tenant(api, desk, own):
    principals = {f"no-{right}": Principal("x", may=set(RIGHTS) - {right}, context={}) for right in RIGHTS}
    principals["reader"] = Principal("x", may=["read", "inspect", "delete"])
    principals["starter"] = Principal("x", may=["start"])
    principals["owner"] = Principal("ann", may=STAFF, labels={"tenant": own})
    principals["stranger"] = Principal("gus", may=RIGHTS, labels={"tenant": f"{own}-other"})
    principals["other-agent"] = Principal("sam", may=RIGHTS, labels={"tenant": own}, agents=["clerk"])
    served = api(auth=by_table(principals))
    callers = {token: served.caller(token) for token in (*principals, None, "wrong")}
    assert routes_of(served.app) == OPEN | ROUTES.keys()

    id = await (owner := callers["owner"]).start(input=["delegate", inline(png())], id=own)
    file = (await owner.until(id, "run_started"))["files"][0]["id"]
    cursor = (await owner.until(id, "asked"))["cursor"]
    await eventually(lambda: owner.ok("GET", "/v1/runs"), lambda got: len(got["runs"]) == 2)
    await eventually(lambda: owner.ok("GET", "/v1/pending"), lambda got: got["items"])

    async def check(route):
        for token in (None, "wrong"):
            refused = await ask(callers[token], route, id, file)
            assert (refused.status_code, refused.json()["code"]) == (401, "unauthenticated"), route
        for right in ROUTES[route][0].split():
            for token in ("reader", "starter") if route in USERS_TOO else (f"no-{right}",):
                refused = await ask(callers[token], route, id, file)
                assert refused.status_code == 403 and right in refused.json()["detail"], route
        for token in ("stranger", "other-agent") if "/runs/{id}" in route else ():
            for theirs in (own, id, f"{id}/call_1"):
                unknown = theirs.replace(own, "u" * len(own))
                hidden, missing = [await ask(callers[token], route, each, file) for each in (theirs, unknown)]
                assert (hidden.status_code, missing.status_code) == (404, 404), route
                assert hidden.text.replace(theirs, unknown) == missing.text

    await asyncio.gather(*map(check, ROUTES))
    for token in ("stranger", "other-agent"):
        for path, empty in (("runs", "runs"), ("usage?by=tenant", "rows"), ("totals", "rows"), ("pending", "items")):
            assert (await callers[token].ok("GET", f"/v1/{path}"))[empty] == []
    stranger = callers["stranger"]
    assert await stranger.ok("GET", "/v1/agents") == {"agents": []}
    assert (await stranger.get(f"/v1/runs?label=tenant={own}")).status_code == 403
    hidden = await stranger.post("/v1/runs", json=NEW | {"after": id})
    assert (hidden.status_code, hidden.json()) == (404, (await stranger.get(path_of(id))).json())

    # Another's id is as free as any, for a run, a fork or a conversation.
    ending = (await stranger.start(id=f"{own}-free")).removeprefix(f"{own}-free")
    assert re.fullmatch(r"~\w{16}", ending) and await stranger.start(id=id) == id + ending
    await stranger.result(id)
    assert await stranger.control(id, "fork", id=f"{id}/call_1") != {"id": f"{id}/call_1"}
    chat = (await owner.ok("POST", f"/v1/conversations/{own}-chat/messages", NEW))["run_id"]
    assert (await stranger.ok("POST", f"/v1/conversations/{chat}/messages", NEW))["run_id"] == chat + ending
    assert (await owner.ok("GET", path_of(id)))["status"]["cursor"] == cursor


async def test_a_confined_caller_gets_its_own_context_and_can_widen_nothing(api, desk, own):
    ann = Principal("ann", may=STAFF, labels={"tenant": own}, agents=["desk"], context={"customer": "c7"})
    principals = {"ann": ann, "bare": Principal("bo", labels={"tenant": own})}
    principals["starter"] = Principal("hook", may=["start"])
    served = api(auth=by_table(principals), temporal_ui="http://127.0.0.1:1/")
    http, operator = served.caller("ann"), served.caller()
    me = await http.ok("GET", "/v1/me")
    assert (me["may"], me["is_confined"], me["temporal_ui"]) == (STAFF, True, None)
    assert (await operator.ok("GET", "/v1/me"))["temporal_ui"] == "http://127.0.0.1:1/namespaces/default/workflows/"

    id = await http.start(input="whose", id=own, labels={"topic": "tax"}, priority=5)
    assert "c7" in (await http.result(own))["parsed"]
    assert (await http.ok("GET", path_of(own)))["summary"]["labels"] == {"tenant": own, "topic": "tax"}
    assert await http.start(id=id) == id
    assert (await http.result(await http.start(after=own)))["error"] is None
    assert (await served.caller("starter").post("/v1/runs", json=NEW | {"after": id})).status_code == 403
    widening = [{"context": {}}, {"priority": 2}, {"labels": {"tenant": "other"}}, {"agent": "clerk"}]
    changes = [{"model": "compat/large"}, {"budget": {"max_llm_calls": 999}}]
    for path, body in [
        *((path, NEW | each) for path in ("/v1/runs", "/v1/conversations/c/messages") for each in widening),
        ("/v1/runs", NEW | {"variant": {}}),
        *((path_of(own, "/retry"), each) for each in changes),
        *((path_of(own, "/fork"), each) for each in (*changes, {"instructions": ""})),
        (path_of(own, "/approve"), {"id": "call_1", "by": "the boss"}),
    ]:
        assert (await http.post(path, json=body)).status_code == 403, body
    assert (await http.delete(path_of(own))).status_code == 403
    assert "183 bytes" in (await http.post("/v1/runs", json=NEW | {"id": "x" * 184})).json()["detail"]

    # A sub-agent's run is its caller's, under either id, and its cost is counted.
    await http.start(input="delegate", id=f"{own}-2", labels={"topic": "refund"})
    item = (await http.until(f"{own}-2", "asked"))["pending"]["id"]
    assert (await http.ok("GET", path_of(f"{own}-2/call_1")))["summary"]["agent"] == "clerk"
    await http.control(f"{own}-2", "deny", id=item, reason="Too much.")
    assert (await http.until(f"{own}-2/call_1", "decided"))["by"] == "ann"
    spent = (await http.result(f"{own}-2"))["usage"]
    usage = await eventually(
        lambda: http.ok("GET", "/v1/usage?label=topic=refund&state=ended"), lambda got: got["rows"]
    )
    assert usage["rows"][0]["usage"] == spent and spent["llm_calls"] == 4

    # A turn never runs with the context of the message before it.
    path, whose = f"/v1/conversations/{own}-chat/messages", NEW | {"input": "whose"}
    await operator.ok("POST", path, whose | {"labels": {"tenant": own}, "context": {"role": "admin"}})
    sent = await served.caller("bare").ok("POST", path, whose)
    assert (await http.result(sent["run_id"], message=sent["id"]))["parsed"] == "{}"

    # A run that was put where the caller's own would go isn't handed to it.
    await operator.start(id=id.replace(own, f"{own}-taken"))
    assert (await http.post(f"/v1/conversations/{own}-taken/messages", json=NEW)).status_code == 409


@pytest.mark.parametrize(
    "fields",
    [{"may": "read"}, {"may": ["write"]}, {"agents": "desk"}, {"labels": {"tenant": None}}, {"labels": None}],
    ids=str,
)
def test_a_malformed_principal_is_refused(fields):
    with pytest.raises(ConfigError):
        Principal("ann", **fields)
