"""The commands for second chances."""

import asyncio
import json
import threading
from pathlib import Path

from endstop import AgentConfig, tool
from tests.cli.harness import CONTROLS, HOSTILE
from tests.support.calls import until
from tests.support.provider import call, calls, http_error, say
from tests.support.runs import histories, journal

SHOP = """
    def refund(cents):
        Path("log").open("a").write(f"refund {cents}\\n")

    @tool(undo=refund)
    def charge(cents: int, note: str = "") -> str:
        Path("log").open("a").write(f"charge {cents}\\n")
        return 1 / cents

    shop = AgentConfig(name="again-shop", model="compat/local", instructions="Sell.", tools=[charge])
"""


def log():
    return Path("log").read_text().splitlines()


async def test_show_retry_in_bulk_and_undo(cli, client, provider, agents):
    both = calls(("charge", {"cents": 5, "note": HOSTILE}), ("charge", {"cents": 0}))
    provider.script(both, http_error(400), say("Sold."))
    file, id = agents(SHOP), client.task_queue
    assert (await cli("run", "-a", file, "--id", id, "Go.")).status == 1
    shown = (await cli("show", id)).out
    assert "! unknown" in shown and "  done" in shown and "A person must look" in shown and not CONTROLS.search(shown)
    bulk = ("retry", "--ending", "llm_permanent_error", "--since", "2h", "-a", file)
    while (await cli(*bulk, "--dry-run")).out != f"{id}\n":  # The list lags by a moment.
        await asyncio.sleep(0.1)
    assert (await cli(*bulk, "--max-llm-calls", "7"))[:2] == (0, f"{id}/retry\n")
    assert ((await cli(*bulk)).out, (await client.get(f"{id}/retry").status()).budget.max_llm_calls) == ("", 7)
    assert (await cli("retry", "--ending", "deadline")).status == (await cli("retry", f"{id}/retry")).status == 2
    undone = await cli("undo", f"{id}/retry", "-a", file, "--json")
    assert (undone.status, sorted(each["state"] for each in undone.json)) == (1, ["undone", "unknown"])
    assert sorted(log()) == ["charge 0", "charge 5", "refund 5"]
    again = await cli("undo", f"{id}/retry", "--retry-failed", "-a", file, "--json")
    assert (again.json, len(log())) == (undone.json, 3)
    assert b'"retries_failed":true' in (await histories(client, f"{id}/retry/undo-2"))[0].events[0].SerializeToString()


async def test_show_calls_nobody_to_a_tool_that_is_only_running(cli, run, provider):
    began, release = threading.Event(), threading.Event()

    @tool
    def ship() -> str:
        began.set()
        release.wait(60)
        return "Shipped."

    provider.script(call("ship"), say("Done."))
    handle = await run(AgentConfig(name="shipper", model="compat/local", tools=[ship]))
    await until(began.is_set)
    shown = (await cli("show", handle.id)).out
    release.set()
    await handle.result()
    assert "It is still running." in shown and "! unknown" not in shown and "A person must look" not in shown


async def test_fork_diff_and_export(cli, client, provider, agents):
    provider.script(call("charge", cents=5), say("Sold."), call("charge", cents=5), say(HOSTILE))
    file, id = agents(SHOP), client.task_queue
    await cli("run", "-a", file, "--id", id, "Go.")
    forked = await cli("fork", id, "--instructions", "Sell more.", "-a", file)
    assert (forked.status, log(), CONTROLS.search(forked.out)) == (0, ["charge 5"], None)
    assert "They part in round 2: the model wrote other words." in forked.out and "+ Sell more." in forked.out
    assert (await cli("diff", id, id, "--json")).json["parts_at"] is None
    assert ((await cli("export", id)).status, (await cli("export", id)).status) == (0, 2)
    assert json.loads(Path("run.json").read_text())["answer"] == "Sold."


async def test_eval_has_a_table_a_baseline_and_a_status_for_ci(cli, client, provider, agents):
    provider.respond = lambda request: say("no" if request.model == "bad" else request.user_texts[0])
    Path("cases.csv").write_text("id,input,expected\nfirst,yes,Yes\nsecond,no,no\n")
    evaluate = ("eval", agents(SHOP), "cases.csv")
    passed = await cli(*evaluate, "--json")
    assert (passed.status, passed.json["variants"][0]["pass_rate"]) == (0, 1)
    Path("base.json").write_bytes(passed.out.encode("utf-16"))  # As PowerShell redirects it.
    worse = await cli(*evaluate, "-m", "compat/local", "-m", "compat/bad", "--baseline", "base.json")
    assert (worse.status, "50% (1/2)" in worse.out, "worse   first: 100% with agents.py, 0% with" in worse.out) == (
        1,
        True,
        True,
    )
    assert (await cli(*evaluate, "-m", "compat/bad", "--min-pass", "0.5")).status == 0


async def test_a_turn_is_retried_forked_compared_exported_and_undone(cli, client, provider, agents):
    provider.script(say("Hello."), call("charge", cents=5), http_error(401), say("Sold."), say("Hi."))
    file, id = agents(SHOP), client.task_queue
    await cli("chat", file, "--id", id, stdin=b"Hello.\nSell.\n")
    first, second = [event.id for event in await journal(client.get(id), "turn_started")]
    refused = await cli("retry", id)
    assert refused.status == 2 and second in refused.err
    again = await cli("retry", id, "--message", second, "-a", file, "--max-llm-calls", "7", "--json")
    assert (again.status, again.json["id"], log()) == (0, id, ["charge 5"])
    assert (await journal(client.get(id), "run_started"))[-1].budget.max_llm_calls == 7
    retry = again.json["message"]
    assert (await cli("retry", id, "--message", second)).out == f"{retry}\n"
    assert "They part in round 1" in (await cli("fork", id, "--message", first, "-a", file)).out
    compared = await cli("diff", id, id, "--message", second, "--other-message", retry, "--json")
    assert (compared.json["parts_at"], compared.json["parts_in"]) == (2, "length")
    await cli("export", id, "--message", retry)
    assert json.loads(Path("run.json").read_text())["answer"] == "Sold."
    assert ((await cli("undo", id, "--message", retry, "-a", file)).status, log()) == (0, ["charge 5", "refund 5"])


async def test_a_retry_in_bulk_is_not_fooled_by_runs_that_only_have_the_id_of_a_retry_or_an_undo(
    cli, client, provider, agents
):
    provider.script(http_error(400), http_error(400), say("Mine."), say("Mine."), say("Sold."))
    file, id = agents(SHOP), client.task_queue
    for each in (f"{id}-a", f"{id}-b", f"{id}-a/retry", f"{id}-b/undo"):
        await cli("run", "-a", file, "--id", each, "--label", f"test={id}", "Go.")
    bulk = ("retry", "--ending", "llm_permanent_error", "--since", "2h", "--label", f"test={id}")
    while len([run async for run in client.list(labels={"test": id}, state="ended")]) < 4:  # The list lags.
        await asyncio.sleep(0.1)
    assert (await cli(*bulk, "--dry-run")).out.split() == [f"{id}-a", f"{id}-b"]
    retried = await cli(*bulk, "-a", file)
    assert (retried.status, retried.out) == (1, f"{id}-b/retry\n") and "isn't this retry" in " ".join(
        retried.err.split()
    )
