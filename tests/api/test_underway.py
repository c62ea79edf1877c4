"""What has been sent and isn't done, whether a worker is there, and the inbox's pages."""

import asyncio

from endstop import Worker
from endstop.api import Principal
from endstop.runs.handles import presence
from tests.api import agents
from tests.api.agents import inline, png
from tests.api.harness import by_table, eventually, path_of


async def test_what_awaits_a_worker_is_listed_once_and_in_order(api, client, worker_options, own, monkeypatch):
    http, customer = (served := api()).caller(), served.caller("customer")

    def say(id, input):
        return customer.ok("POST", f"/v1/conversations/{own}/messages", {"agent": "desk", "id": id, "input": input})

    async with Worker(client, [agents.desk()], **worker_options):
        chat = (await say("m1", "refund"))["run_id"]
        item = (await http.until(chat, "asked"))["pending"]["id"]
        assert await customer.ok("GET", path_of(chat, "/worker")) == {"is_up": True}
        assert (await http.ok("GET", path_of(chat)))["accepted"] == []

    long = "Then this. " * 2_000
    for _ in range(2):
        await http.ok("POST", path_of(chat, "/steer"), {"id": "s1", "text": "INSIDE"})
        assert (await http.control(chat, "approve", id=item, by="INSIDE", request_id="r1"))["is_settled"]
        await say("m2", [long, inline(png())])
        await say("m3", "Never mind.")
        await customer.ok("POST", path_of(chat, "/cancel?message=m3"))
    for again in ({"request_id": "r2"}, {}):
        assert (
            await http.post(path_of(chat, "/approve"), json={"id": item, "by": "INSIDE"} | again)
        ).status_code == 409

    steer, decision, second, third, cancel = (await http.ok("GET", path_of(chat)))["accepted"]
    assert (steer["kind"], steer["id"], steer["text"]) == ("steer", "s1", "INSIDE")
    assert (decision["item"], decision["decision"]["by"]) == (item, "INSIDE")
    assert second["text"].startswith(long.strip()) and [file["name"] for file in second["files"]] == ["scan.png"]
    assert (third["id"], cancel["kind"], cancel["turn"]) == ("m3", "cancel", "m3")
    outside = await customer.get(path_of(chat))
    assert [each["kind"] for each in outside.json()["accepted"]] == ["decision", "message", "message", "cancel"]
    assert "INSIDE" not in outside.text

    await eventually(lambda: customer.ok("GET", path_of(chat, "/worker")), lambda got: not got["is_up"])
    looks, look = [], presence._look
    monkeypatch.setattr(presence, "TRUSTED_FOR", 0.0)
    monkeypatch.setattr(presence, "_answers", type(presence._answers)(10))
    monkeypatch.setattr(presence, "_look", lambda *given: looks.append(1) or look(*given))
    tabs = await asyncio.gather(*(customer.ok("GET", path_of(chat, "/worker")) for _ in range(20)))
    assert tabs == [{"is_up": False}] * 20 and len(looks) == 1

    async with Worker(client, [agents.desk()], **worker_options):
        assert (await http.result(chat, message="m2"))["error"] is None
        assert (await http.result(chat, message="m3"))["error"]["category"] == "cancelled"
        assert (await http.ok("GET", path_of(chat)))["accepted"] == []
        assert await customer.ok("GET", path_of(chat, "/worker")) == {"is_up": True}
        assert (await http.control(chat, "approve", id=item, by="INSIDE", request_id="r1"))["is_settled"]


async def test_the_inbox_has_the_oldest_first_on_pages_and_is_searched(api, desk, own):
    labels = {"tenant": own}
    served = api(auth=by_table({"customer": Principal("cy", labels=labels)}))
    http, customer = served.caller(), served.caller("customer")
    ids, items = [f"{own}-{name}" for name in "dbeac"], []
    for id, input in zip(ids, ("refund", "question", "delegate", "refund", "refund"), strict=True):
        await http.start(input=input, id=id, labels=labels)
        items.append((await http.until(id, "asked"))["pending"]["id"])

    def page(caller=http, **query):
        return caller.ok("GET", "/v1/pending", params={"label": f"tenant={own}", **query})

    async def found(caller=http, **query):
        return [item["run_id"] for item in (await page(caller, **query))["items"]]

    await eventually(found, lambda got: got == ids)
    first = await page(limit=2)
    assert (first["total"], first["more"], first["agents"]) == (5, True, ["clerk", "desk"])
    await http.control(ids[0], "deny", id=items[0])  # That moves no item to a page that has been read.
    second = await page(limit=2, cursor=first["next"])
    last = await page(limit=2, cursor=second["next"])
    assert [item["run_id"] for each in (first, second, last) for item in each["items"]] == ids
    assert (last["more"], last["next"]) == (False, None)
    assert (await http.get("/v1/pending?cursor=wrong")).status_code == 422

    assert await found(asked_by="clerk") == [ids[2]] and await found(asked_by="desk") == ids[1:]
    assert await found(kind="question") == await found(search="ORDER which") == [ids[1]]
    assert await found(search="refund amount") == ids[2:]
    # A customer finds only by what it is shown.
    assert await found(customer, search="order") == [ids[1]]
    assert await found(customer, search="refund") == await found(customer, asked_by="clerk") == []
    assert (await page(customer))["agents"] == ["desk"]

    for _ in range(2):
        await customer.control(ids[1], "answer", id=items[1], text="1042", request_id="r1")
        assert (await http.result(ids[1]))["error"] is None


async def test_a_page_that_was_opened_by_one_principal_cannot_act_as_another_of_that_name(api):
    served = api(auth=by_table({each: Principal("sam", labels={"tenant": each}) for each in ("acme", "globex")}))
    acme, globex = served.caller("acme"), served.caller("globex")
    meant = {"X-Endstop-Principal": (await acme.ok("GET", "/v1/me"))["id"]}
    assert [(await each.get("/v1/runs", headers=meant)).status_code for each in (acme, globex)] == [200, 401]
