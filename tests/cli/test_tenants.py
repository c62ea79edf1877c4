"""`--label` and the commands that look across runs. The model is scripted."""

import asyncio
import csv
import shlex

import pytest
from temporalio.converter import DataConverter

from endstop import Client, Worker
from endstop.cli.display.spreadsheet import print_csv
from tests.cli.harness import CONTROLS, HOSTILE
from tests.runs.test_reads import Zip, variant
from tests.runs.test_tenants import boss, clerk, respond


async def test_an_operator_finds_counts_decides_and_cancels_a_tenants_runs(cli, client, serve, provider):
    provider.respond, label = respond, f"tenant={client.task_queue}"
    await serve(boss, clerk)
    tasks = [("boss", f"pass pay {HOSTILE}"), ("clerk", "pay 2")]
    ids = [(await cli("start", *task, "--label", label, "--priority", "2")).out.strip() for task in tasks]
    async with asyncio.timeout(60):
        while len(items := (await cli("inbox", "--label", label, "--json")).json_lines) < 2:
            await asyncio.sleep(0.1)
    assert sorted(item["run_id"] for item in items) == ids

    shown = (await cli("inbox", "--label", label, "--agent", "boss")).out
    assert not CONTROLS.search(shown)
    [command] = [line for line in shown.splitlines() if "endstop approve" in line]
    assert (await cli(*shlex.split(command)[1:])).status == 0
    assert (await cli("cancel", "--label", "tenant=nobody"))[1:] == ("", "Cancelling 0 runs.\n")
    done = await client.get(ids[0]).result()
    assert ids[1] in (await cli("cancel", "--label", label, "--json")).json["cancelled"]
    usage = done.usage + (await client.get(ids[1]).result()).usage

    async with asyncio.timeout(60):
        while len((await cli("list", "--label", label, "--state", "ended", "--json")).json_lines) < 3:
            await asyncio.sleep(0.1)
    head, row = (await cli("usage", "--by", "tenant", "--label", label, "--since", "1h")).out.splitlines()
    assert head.startswith("TENANT")
    assert row.split() == [
        *(client.task_queue, "2", "0", "5"),
        *(f"{usage.input_tokens:,}", f"{usage.output_tokens:,}", f"${usage.cost_usd:.4f}"),
    ]
    [row] = csv.DictReader((await cli("usage", "--by", "tenant", "--label", label, "--csv")).out[1:].splitlines())
    assert (row["tenant"], row["llm_calls"], row["cost_usd"]) == (client.task_queue, "5", f"{usage.cost_usd:.6f}")
    assert "ENDSTOP_DATABASE_URL" in (await cli("usage", "--by", "model")).err
    assert (await cli("list", "--label", label)).out.count(label) == 3
    assert "no such runs" in (await cli("list", "--label", label, "--until", "2020-01-01")).err
    assert label in (await cli("show", ids[0])).out


async def test_the_inbox_says_when_it_cannot_read_a_run(cli, client, provider):
    provider.respond, label = respond, f"tenant={client.task_queue}"
    secret = variant(client, data_converter=DataConverter(payload_codec=Zip()))
    async with Worker(secret, [clerk]), asyncio.timeout(60):
        await secret.start(clerk, "pay 1", labels={"tenant": client.task_queue})
        while not [item async for item in secret.pending(labels={"tenant": client.task_queue})]:
            await asyncio.sleep(0.1)
    assert "may await a person: 1. Set ENDSTOP_CODEC" in (await cli("inbox", "--label", label)).err
    # On the first queue, a worker with no codec would leave the run to the one that has it.
    secret = Client(secret.temporal, task_queue=f"{client.task_queue}-plain")
    async with Worker(client, [clerk], task_queue=secret.task_queue):
        id = (await secret.start(clerk, "Go.")).id
        assert "give every worker its codec" in str(await client.temporal.get_workflow_handle(id).result())


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["list", "--label", "acme"], "NAME=VALUE"),
        (["list", "--label", "a=1", "--label", "a=2"], "two values"),
        (["start", "desk", "Go.", "--label", "tenant=acme,team=x"], "Repeat the flag"),
        (["usage", "--since", "yesterday"], "2026-12-01"),
        (["usage", "--until", "999999999d"], "2026-12-01"),
        (["usage", "--json", "--csv"], "either"),
        (["cancel"], "either"),
        (["cancel", "one", "--label", "a=1"], "either"),
        (["cancel", "--label", "a="], "printable text"),
    ],
)
async def test_bad_filters_are_refused_before_a_server_is_started(cli, args, cause):
    outcome = await cli(*args)
    assert (outcome.status, cause in outcome.err, "Starting" in outcome.err) == (2, True, False)


def test_a_spreadsheet_takes_each_name_for_text(capsysbinary):
    formulas, plain = ["=1+1", "+1", "-1", "@SUM(1)", " \t=1", "\uff1d1"], ['a;=1,"b"', "Müller", "a-1"]
    print_csv([[name, -1] for name in (*formulas, *plain)])
    written = capsysbinary.readouterr().out
    assert written.startswith(b'\xef\xbb\xbf"\'=1+1",-1\r\n')
    read = [name for name, _ in csv.reader(written.decode("utf-8-sig").splitlines())]
    assert read == [*(f"'{name}" for name in formulas), *plain]
