"""A search through a real Temporal server, to each of those who read it. The provider is scripted, on loopback."""

import json

import pytest

from endstop import ModelSettings, Quota
from tests.api.harness import api, path_of, read_events  # noqa: F401
from tests.cli.harness import CONTROLS
from tests.database.marks import on_sqlite
from tests.support.databases import eventually, outlive_retention
from tests.support.provider import Search, http_error, say
from tests.web_search.pages import ANSWER, FERRY, PLACED, SEARCH, TEXT, TIDES, guide, placed

pytestmark = on_sqlite


async def test_citations_reach_staff_customers_the_command_line_the_ledger_and_the_archive(
    client,
    serve,
    provider,
    api,  # noqa: F811
    cli,
):
    await serve(guide())
    await client.set_quota(Quota("monthly", per="tenant", usd=50, period="month"))
    first = say("Looking.", searches=(Search(SEARCH.query, is_open=True),), stop="paused")
    provider.script(first, ANSWER)
    served, whole = api(), f"Looking.{TEXT}"
    staff, customer = served.caller("acme"), served.caller("customer")
    id = await customer.start("guide")

    for http in (customer, staff):
        result = await http.result(id)
        assert (result["parsed"], placed(whole, result["citations"])) == (whole, PLACED)
        assert result["citations"][0]["quote"] == "From Tides at Oslo."
        journal, transcript = [await http.ok("GET", path_of(id, rest)) for rest in ("/journal", "/transcript")]
        replied = [each["turn"] for each in journal["events"] if each["type"] == "model_replied"]
        for turn in (replied[-1], transcript["messages"][-1]):
            assert placed(turn["text"], turn["citations"]) == PLACED
        # The outside has one message for the paused reply, and nothing of what was searched for.
        assert len(transcript["messages"]) == (3 if http is staff else 2)
        assert ("INSIDE" in json.dumps([result, journal, transcript])) == (http is staff)

    cost = result["usage"]["cost_usd"]

    async def is_billed():
        [row], [quota] = await client.usage(), await client.quotas(labels={"tenant": "acme"})
        spent = [row.usage.cost_usd, *(each.usd for each in quota.used)]
        return row.usage.web_searches == 1 and spent == pytest.approx([cost, cost])

    await eventually(is_billed)
    await outlive_retention(client, id)
    assert await staff.result(id) == result
    printed, watched = await cli("result", id), await cli("watch", id)
    assert TIDES[0] not in printed.out and f"[1] {TIDES[1]}  {TIDES[0]}" in printed.err
    for words in (f'✓ web_search query="{SEARCH.query}"  → 2 pages', "1 search ·", f"[2] {FERRY[1]}  {FERRY[0]}"):
        assert words in watched.out
    for shown in (await cli("show", id), await cli("show", id, "--transcript")):
        assert TIDES[0] in shown.out and not CONTROLS.search(shown.out)


@pytest.mark.parametrize("accept", [None, lambda answer, context: None], ids=["at once", "once accepted"])
async def test_a_chat_front_end_gets_the_citations_of_each_message(serve, provider, api, accept):  # noqa: F811
    await serve(guide(accept=accept))
    served, provider.respond = api(), lambda _: ANSWER
    for caller in ("customer", "acme"):
        body = {"threadId": caller, "runId": "1", "messages": [{"id": "m", "role": "user", "content": "When?"}]}
        async with served.caller(caller).stream("POST", "/v1/ag-ui/guide", json=body) as response:
            events = [event async for event in read_events(response)]
        custom = {each["name"]: each["value"] for each in events if each["type"] == "CUSTOM"}
        cited = custom["endstop.citations"]
        text = "".join(each.get("delta", "") for each in events if each.get("messageId") == cited["messageId"])
        assert placed(text, cited["citations"]) == PLACED
        assert events[-1]["metadata"]["endstop"]["citations"] == cited["citations"]
        assert ("endstop.provider_calls" in custom) == ("INSIDE" in json.dumps(events)) == (caller == "acme")


async def test_a_fork_finishes_a_paused_reply_and_a_retry_begins_it_anew(client, serve, provider, api):  # noqa: F811
    await serve(guide())
    customer, paused = api().caller("customer"), ANSWER.with_(stop="paused")
    provider.script(paused, say("Well. ", stop="paused"), http_error(401))
    failed = client.get(await customer.start("guide"))
    assert (await failed.result()).error

    provider.script(say("That is all."))
    result = await (await failed.fork(step=3)).result()
    assert (result.parsed, placed(result.parsed, result.citations)) == (f"{TEXT}Well. That is all.", PLACED)

    provider.script(say("At six."))
    retry = await failed.retry()
    assert (await retry.result()).parsed == "At six."
    transcript = await customer.ok("GET", path_of(retry.id, "/transcript"))
    assert [each["text"] for each in transcript["messages"][1:]] == [f"{TEXT}Well. ", "At six."]


async def test_a_rehearsal_searches_again_but_is_not_given_a_remote_server(client, serve, provider):
    servers = [{"type": "url", "name": "shop", "url": "https://shop.example/mcp"}]
    extra = {"mcp_servers": servers, "tools": [{"type": "mcp_toolset", "mcp_server_name": "shop"}]}
    await serve(guide(model_settings=ModelSettings(extra=extra)))
    provider.script(ANSWER, ANSWER)
    run = await client.start("guide", "When is high tide?")
    (await run.result()).unwrap()
    fork = await run.fork(step=1)
    (await fork.result()).unwrap()

    real, rehearsed = (request.body for request in provider.requests)
    assert (real["mcp_servers"], len(real["tools"])) == (servers, 2)
    assert ("mcp_servers" in rehearsed, [tool["name"] for tool in rehearsed["tools"]]) == (False, ["web_search"])
    assert "tools in `extra` that may have effects" in json.dumps(
        [each.model_dump(mode="json") async for each in fork.events()]
    )
