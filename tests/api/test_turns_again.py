"""Second chances for a turn, over HTTP. The model is scripted."""

from endstop import AgentConfig
from endstop.api import Principal
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call, replay
from tests.api.harness import STAFF, by_table, path_of
from tests.support.provider import http_error, say
from tests.workflows.test_turns_again import charge


async def test_staff_mend_a_turn_and_its_customer_sees_only_the_answer(api, serve, own, tmp_path):
    model = ScriptedModel(
        *("Hello.", call("charge", cents=5), ModelError("config", "No key."), "Paid.", "Later.", "Forked.")
    )
    await serve(desk := AgentConfig(name="desk", model=model.name, tools=[charge]))
    principals = {
        "staff": Principal("sam", may=STAFF, labels={"tenant": own}),
        "customer": Principal("cy", labels={"tenant": own}),
        "stranger": Principal("gus", may=STAFF, labels={"tenant": f"{own}-other"}),
    }
    staff, customer, stranger = map(api(auth=by_table(principals)).caller, principals)

    async def send(text, id):
        await customer.ok("POST", f"/v1/conversations/{own}/messages", {"agent": "desk", "input": text, "id": id})
        await customer.result(own, message=id)

    async def said(id):
        return [each["text"] for each in (await customer.ok("GET", path_of(id, "/transcript")))["messages"]]

    await send("Hi.", "m1")
    await send("Pay.", "m2")
    chat = (await staff.ok("GET", path_of(own)))["summary"]["id"]
    for method, route in [*(("POST", r) for r in ("retry", "undo", "fork")), ("GET", "export"), ("GET", "diff")]:
        refusals = [await each.request(method, path_of(chat, f"/{route}?message=m2")) for each in (customer, stranger)]
        assert [each.status_code for each in refusals] == [403, 404]
    assert (await staff.post(path_of(own, "/retry"))).status_code == 409
    assert (await staff.post(path_of(own, "/retry?message=m9"))).status_code == 404

    retry = (await staff.ok("POST", path_of(own, "/retry?message=m2")))["message"]
    assert (await customer.result(own, message=retry))["parsed"] == "Paid."
    await send("Bye.", "m3")
    assert await said(own) == ["Hi.", "Hello.", "Pay.", "Paid.", "Bye.", "Later."]

    fork = (await staff.ok("POST", path_of(own, "/fork?message=m2"), {"step": 2, "live_tools": True}))["id"]
    await staff.result(fork)
    assert await said(fork) == ["Hi.", "Hello.", "Pay.", "Forked."]
    compared = await staff.ok("GET", path_of(own, "/diff"), params={"message": retry, "other": fork})
    assert (compared["parts_at"], compared["parts_in"]) == (2, "text")
    assert (await staff.get(path_of(own, "/diff?message=m1"))).status_code == 422

    (tmp_path / "turn.json").write_bytes((await staff.get(path_of(own, "/export"), params={"message": retry})).content)
    assert (await replay(desk, tmp_path / "turn.json")).parsed == "Paid."
    await staff.result((await staff.ok("POST", path_of(own, "/undo"), params={"message": retry}))["undo_id"])
    assert [each["state"] for each in (await staff.ok("GET", path_of(own, "/effects?message=m2")))["effects"]] == [
        "undone"
    ]


async def test_a_customers_transcript_marks_a_message_for_as_long_as_it_is_set_aside(api, serve, provider, own):
    refused = {"Rude."}
    provider.respond = lambda request: http_error(400) if refused.intersection(request.user_texts) else say("Fine.")
    await serve(AgentConfig(name="desk", model="compat/local"))
    labels = {"tenant": own}
    principals = {"staff": Principal("sam", may=STAFF, labels=labels), "customer": Principal("cy", labels=labels)}
    staff, customer = map(api(auth=by_table(principals)).caller, principals)

    async def marks():
        return [
            each.get("is_set_aside") for each in (await customer.ok("GET", path_of(own, "/transcript")))["messages"]
        ]

    for id, text in enumerate(["Hi.", "Rude."]):
        await customer.ok("POST", f"/v1/conversations/{own}/messages", {"agent": "desk", "input": text, "id": f"m{id}"})
        await customer.result(own, message=f"m{id}")
    assert await marks() == [None, None, True]
    refused.clear()
    retry = await staff.ok("POST", path_of(own, "/retry?message=m1"))
    await customer.result(own, message=retry["message"])
    assert await marks() == [None] * 4
