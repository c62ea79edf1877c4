"""The HTTP API, AG-UI and the CLI on runs that only the archive has. Only the model is scripted."""

import json

from endstop import File
from endstop.client import reader_of
from endstop.runs.reading.reader import Reader
from tests.api.harness import api, path_of  # noqa: F401
from tests.cli.conftest import cli, plain_environment  # noqa: F401
from tests.database.listings import ACME, FAILURE, listed, swept
from tests.database.marks import on_sqlite
from tests.database.shop import shop
from tests.support.databases import archived, eventually, outlive_retention, without_database
from tests.support.provider import call, http_error, say

FAIL = http_error(401)
ROUTES = ("", "/result", "/journal", "/events", "/transcript", "/effects", "/export", "/diff?other=old")


def ag_ui(thread, *ids):
    messages = [{"id": id, "role": "user", "content": "Hi."} for id in ids]
    return {"threadId": thread, "runId": "r", "messages": messages, "tools": [], "context": [], "forwardedProps": {}}


@on_sqlite
async def test_each_route_and_command_reads_an_archived_run_and_only_its_tenant_does(
    client,
    serve,
    provider,
    no_sweeps,
    api,  # noqa: F811
    cli,  # noqa: F811
):
    provider.script(call("helper", task="Go."), call("charge", cents=1), say("Below."), FAIL, FAIL, say("Hello."))
    await serve(shop)
    served = api()
    acme, customer, globex = map(served.caller, ("acme", "customer", "globex"))
    run = await client.start(shop, ["Go.", File(data=b"A note.", name="note.txt")], id="old", labels=ACME)
    await run.result()
    chat = client.conversation("chat", shop, labels=ACME)
    for id in "ab":
        await (await chat.send("Hi.", id=id)).result()
    await chat.close()
    await client.get("chat").result()
    paths = [path_of("old", rest) for rest in (*ROUTES, f"/files/{(await run.transcript())[0].files[0].id}")]
    paths += [path_of("old/call_1"), path_of("chat", "/result?message=a"), path_of("chat", "/transcript")]
    commands = [("show", "old"), ("show", "chat", "--transcript"), ("watch", "old"), ("result", "old")]
    commands += [("diff", "old", "chat", "--other-message", "b")]

    async def everything():
        answers = [await caller.get(path) for caller in (acme, customer, globex) for path in paths]
        answers += [await caller.post("/v1/ag-ui/shop", json=ag_ui("chat", "b")) for caller in (acme, customer)]
        return [(each.status_code, each.text) for each in answers], [await cli(*each, "--json") for each in commands]

    await archived(client, "chat")
    before = await everything()
    await outlive_retention(client, "old", "old/call_1", "chat")

    async def are_unlisted():
        return not await listed(without_database(client))

    await eventually(are_unlisted)
    assert await everything() == before
    statuses = [status for status, _ in before[0]]
    assert (statuses[: len(paths)], statuses[2 * len(paths) :]) == ([200] * len(paths), [404] * len(paths) + [200] * 2)
    assert [each.status for each in before[1]] == [0, 0, 1, 1, 0]
    assert "Hello." in before[0][-1][1]

    async def search(caller, **query):
        found, cursor = [], {}
        while cursor is not None:
            page = await caller.ok("GET", "/v1/runs", params={"limit": 1} | query | cursor)
            found += [(row["id"], row.get("failed_turns")) for row in page["runs"]]
            cursor = page["next"] and {"cursor": page["next"]}
        return found

    assert await search(customer, failed=True) == [("chat", 1), ("old", None)]
    assert await search(customer, turn_ending=FAILURE) == [("chat", 1)]
    assert sorted(await search(acme, id_prefix="old")) == [("old", None), ("old/call_1", None)]
    cursor = (await acme.ok("GET", "/v1/runs?limit=1"))["next"]
    assert await search(globex) == await search(globex, id_prefix="old") == await search(globex, cursor=cursor) == []
    assert "1 failed turn" in (await cli("list", "--turn-ending", FAILURE)).out
    assert [row["id"] for row in (await cli("list", "--failed", "--id-prefix", "o", "--json")).json_lines] == ["old"]

    assert (await cli("export", "old")).status == 0
    assert (await acme.post(path_of("old", "/steer"), json={"text": "More."})).status_code == 409
    for control in ("retry", "fork", "undo", "cancel"):
        assert (await globex.post(path_of("old", f"/{control}"))).status_code == 404
    provider.script(say("Forked."), say("Retried."))
    assert (await acme.result((await acme.control("old", "fork"))["id"]))["parsed"] == "Forked."
    assert (await cli("retry", "--ending", FAILURE, "--since", "1h")).out == "old/retry\n"
    await client.get("old/retry").result()
    assert [each["state"] for each in (await cli("undo", "old/retry", "--json")).json] == ["undone"]


@on_sqlite
async def test_a_retry_in_bulk_takes_the_last_turns_of_open_conversations(client, serve, provider, no_sweeps, cli):  # noqa: F811
    provider.script(FAIL, FAIL, say("Moved on."), FAIL, FAIL, say("Retried."))
    await serve(shop)
    for id, messages in (("waiting", "a"), ("moved-on", "ab"), ("closed", "a"), ("other", "a")):
        for message in messages:
            chat = client.conversation(id, shop, labels={} if id == "other" else ACME)
            await (await chat.send("Hi.", id=message)).result()
    await client.conversation("closed", shop).close()

    async def are_all_known():
        return len(await listed(client, failed=True)) == 4

    await eventually(are_all_known)
    bulk = ("retry", "--ending", FAILURE, "--since", "1h", "--label", "tenant=acme")
    assert (await cli(*bulk, "--dry-run")).out == "waiting a\n"
    retried = json.loads((await cli(*bulk, "--json")).out)
    assert (await client.conversation(retried["id"], shop).turn(retried["message"]).result()).parsed == "Retried."
    assert (await cli(*bulk)).out == ""


async def test_a_conversations_effects_ask_only_for_the_undos_that_there_may_be(
    client, serve, provider, no_sweeps, monkeypatch
):
    monkeypatch.setattr("endstop.runs.archiving.archiver.Archiver.hear", lambda *_: None)  # It knows of no undo's end.
    for last in (say("One."), say("Two."), FAIL, say("Four.")):
        provider.script(call("charge", cents=1), last)
    await serve(undoing := shop.with_(on_error="undo"))
    chat = client.conversation("chat", undoing)
    for id in "abcd":
        await (await chat.send("Hi.", id=id)).result()
    await chat.turn("b").undo()
    asked, describe = set(), Reader.describe

    async def noting(self, run_id, *rest, **options):
        asked.add(run_id.partition("-")[0])
        return await describe(self, run_id, *rest, **options)

    monkeypatch.setattr(Reader, "describe", noting)
    for undos in (4, 2):  # Until the first sweep, the database can't know of undos that are older than itself.
        asked.clear()
        assert [each.state for each in await client.get("chat").effects()] == ["done", "undone", "undone", "done"]
        assert len(asked - {"chat"}) == undos
        await swept(client, (await reader_of(client).describe("chat")).description.start_time)
