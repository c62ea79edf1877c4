"""Finding one's way between runs and turns, over HTTP. The model is scripted."""

import asyncio

from endstop import AgentConfig, tool
from endstop.api import Principal
from endstop.models import ModelError
from endstop.testing import ScriptedModel, call
from tests.api.harness import STAFF, by_table, path_of
from tests.workflows.test_turns_again import charge

FAILURE = ModelError("config", "No key.")


@tool(read_only=True)
def balance() -> str:
    return "Nothing is owed."


def staff_of(api, tenant):
    return api(auth=by_table({"staff": Principal("sam", may=STAFF, labels={"tenant": tenant})})).caller("staff")


async def done(staff, id, route, body=None):
    started = await staff.ok("POST", path_of(id, route), body)
    await staff.result(id := started.get("undo_id", started["id"]))
    return id


async def with_forks(staff, id, **params):
    """A listing lags behind its runs."""
    while not (found := await staff.ok("GET", path_of(id, "/relatives"), params=params))["forks"]:
        await asyncio.sleep(0.1)
    return found


async def test_a_run_and_its_retry_forks_and_undo_name_each_other(api, serve, own):
    calls = [call("balance"), call("charge", cents=5)]
    model = ScriptedModel(*calls, FAILURE, "Paid.", calls[1], calls[0], "Forked.", "Again.", "A stranger.")
    await serve(AgentConfig(name="desk", model=model.name, tools=[charge, balance]))
    staff = staff_of(api, own)
    id = (await staff.ok("POST", "/v1/runs", {"agent": "desk", "input": "Pay.", "id": own}))["id"]
    await staff.result(id)
    retry = await done(staff, id, "/retry")
    fork = await done(staff, id, "/fork", {"step": 2})
    second = await done(staff, fork, "/fork", {"step": 3})
    undo = await done(staff, retry, "/undo")
    lookalike = await staff.ok("POST", "/v1/runs", {"agent": "desk", "input": "Hi.", "id": f"{id}/fork-12345678"})
    await staff.result(lookalike["id"])

    found = await with_forks(staff, id)
    assert (found["origin"], found["retry"]["run_id"], found["retry"]["ending"]) == (None, retry, "success")
    assert [(each["run_id"], each["origin"]["step"], each["is_rehearsal"]) for each in found["forks"]] == [
        (fork, 2, True)
    ]
    assert ([each["run_id"] for each in found["undos"]], found["last_step"]) == ([f"{id}/undo"], 3)
    for other, relation, origin, before in [
        (retry, "retry", id, 0),
        (fork, "fork", id, 1),
        (second, "fork", fork, 3),
        (undo, "undo", retry, 0),
    ]:
        found = await staff.ok("GET", path_of(other, "/relatives"))
        assert (found["origin"]["relation"], found["origin"]["run_id"]) == (relation, origin)
        assert found["steps_before"] == before

    compared = await staff.ok("GET", path_of(id, "/diff"), params={"other": fork})
    marks = [(each["tool"], each.get("is_rehearsed")) for one in compared["right"]["rounds"] for each in one["calls"]]
    assert marks == [("balance", None), ("charge", True), ("balance", None)]
    assert (compared["parts_at"], compared["parts_in"]) == (3, "length")


async def test_a_failed_turn_is_found_and_names_its_own_retry_fork_and_undo(api, serve, own):
    model = ScriptedModel("Hello.", call("charge", cents=5), FAILURE, "Forked.", "Paid.")
    await serve(AgentConfig(name="desk", model=model.name, tools=[charge]))
    staff = staff_of(api, own)
    for text, id in [("Hi.", "m1"), ("Pay.", "m2")]:
        await staff.ok("POST", f"/v1/conversations/{own}/messages", {"agent": "desk", "input": text, "id": id})
        await staff.result(own, message=id)
    fork = await done(staff, own, "/fork?message=m2", {"step": 2})
    undo = await done(staff, own, "/undo?message=m2")
    retry = (await staff.ok("POST", path_of(own, "/retry?message=m2")))["message"]
    await staff.result(own, message=retry)

    async def turns(**params):
        found = await staff.ok("GET", path_of(own, "/turns"), params=params)
        return [(each["message_id"], each["steps"]) for each in found["turns"]], found["more"]

    assert await turns() == ([("m1", 1), ("m2", 2), (retry, 1)], False)
    assert await turns(limit=1) == ([(retry, 1)], True)
    assert await turns(failed=True) == await turns(message="m2") == ([("m2", 2)], False)
    found = await with_forks(staff, own, message="m2")
    assert (found["retry"]["message_id"], found["retry"]["ending"]) == (retry, "success")
    assert [each["run_id"] for each in (*found["forks"], *found["undos"])] == [fork, undo]
    other = await staff.ok("GET", path_of(own, "/relatives?message=m1"))
    assert (other["retry"], other["forks"], other["undos"]) == (None, [], [])
    for id, params in [(own, {"message": retry}), (fork, {}), (undo, {})]:
        assert (await staff.ok("GET", path_of(id, "/relatives"), params=params))["origin"]["message_id"] == "m2"
