"""The example of docs/access.md, as it would be copied."""

from tests.api.harness import eventually, path_of
from tests.test_docs import ROOT, blocks


async def test_the_guides_customers_see_only_their_own_outside_and_approve_nothing(api, desk, own):
    [code] = blocks(ROOT / "docs/access.md", "python")
    exec(code, guide := {})
    served = api(auth=guide["authenticate"])

    def caller(kind, tenant, name):
        return served.caller(guide["issue_token"](guide[kind](tenant, name)))

    customer, neighbour = caller("customer", own, "c7"), caller("customer", own, "c8")
    approver, operator = caller("approver", own, "dana"), caller("operator", own, "sam")
    strangers = [caller(kind, f"{own}-other", "c7") for kind in ("customer", "approver", "operator")]
    for token in (None, "wrong"):
        assert (await served.caller(token).get("/v1/me")).status_code == 401

    id = (
        await customer.ok("POST", "/v1/conversations/chat/messages", {"agent": "desk", "input": "refund", "id": "m"})
    )["run_id"]
    [item] = (await eventually(lambda: approver.ok("GET", "/v1/pending"), lambda got: got["items"]))["items"]
    for other in (neighbour, *strangers):
        assert [(await other.get(path_of(each))).status_code for each in (id, "chat")] == [404, 404]
        assert (await other.ok("GET", "/v1/runs"))["runs"] == (await other.ok("GET", "/v1/pending"))["items"] == []

    assert (await customer.post("/v1/runs", json={"agent": "clerk", "input": "refund"})).status_code == 403
    for http in (customer, operator):
        assert (await http.post(path_of(id, "/approve"), json={"id": item["id"]})).status_code == 403
    assert item["arguments"] == {"amount": 5}
    await approver.control(id, "approve", id=item["id"])
    assert (await customer.result("chat", message="m"))["parsed"] == "Refunded 5."
    journals = [(await http.get(path_of(id, "/journal"))).text for http in (customer, approver, operator)]
    assert ["scripted/api" in journal for journal in journals] == [False, False, True]
