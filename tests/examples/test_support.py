"""The support service as its page starts it, on the local server and its SQLite file. The model is its script."""

import asyncio
import re
import signal
import sys
from asyncio.subprocess import PIPE, STDOUT
from contextlib import AsyncExitStack
from datetime import UTC, datetime

import pytest

from endstop.server.ports import free_port
from tests.api.harness import Http, eventually, path_of
from tests.server.conftest import home  # noqa: F401

MONTH = f"/invoices/{datetime.now(UTC):%Y/%m}"


class Service:
    def __init__(self, process):
        self.process, self.output = process, ""

    async def says(self, pattern):
        async with asyncio.timeout(90):
            while not (found := re.search(pattern, self.output)):
                line = await self.process.stdout.readline()
                assert line, self.output
                self.output += line.decode()
        return found


@pytest.fixture
async def service(isolated, home, examples, monkeypatch):  # noqa: F811
    for name in ("PORT", "ENDSTOP_SERVER_PORT"):
        monkeypatch.setenv(name, str(free_port()))
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "support", cwd=examples, stdout=PIPE, stderr=STDOUT
    )
    yield Service(process)
    if process.returncode is None:
        process.kill()
    await process.wait()


@pytest.fixture
async def callers(service):
    await service.says("Uvicorn running")
    printed = dict(re.findall(r"^([A-Z_]+)=(\S+)$", service.output, re.MULTILINE))
    url = printed.pop("URL")
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(Http(url, token)) for token in (*printed.values(), None)]


def run_path(id, rest=""):
    return f"/agents{path_of(id, rest)}"


async def send(customer, text):
    return await customer.ok("POST", "/agents/v1/conversations/help/messages", {"agent": "support", "input": text})


async def answer(customer, sent):
    return await customer.ok("GET", run_path("help", "/result"), params={"message": sent["id"], "wait": 50})


async def chat(customer, text):
    result = await answer(customer, await send(customer, text))
    return result["error"] or result["parsed"]


@pytest.mark.slow
async def test_two_tenants_chat_approve_meet_their_caps_are_invoiced_and_erase_a_customer(service, callers):
    ann, bob, sam, other_ann, gia, operator, nobody = callers
    assert "support runs on a script" in service.output

    # Customers chat, and reach neither another's order nor another's chat.
    sent = await send(ann, "Order 1042 arrived broken.")
    for customer in (bob, other_ann):
        assert await chat(customer, "Refund order 1042.") == "I can't find that order."
    for stranger in (bob, other_ann, gia):
        assert (await stranger.get(run_path(sent["run_id"]))).status_code == 404

    # The webhook tells the staff, and only they can approve.
    item, run_id = (await service.says(r"staff of acme: item (\S+) of '(\S+)' awaits")).groups()
    forged = {
        "webhook-id": "1",
        "webhook-timestamp": f"{datetime.now(UTC).timestamp():.0f}",
        "webhook-signature": "v1,?",
    }
    assert (await nobody.post("/webhooks/endstop", content=bytes(1_000_001))).status_code == 413
    for headers in ({}, forged, forged | {"webhook-signature": "v1,AAAA"}, forged | {"webhook-signature": "none"}):
        assert (await nobody.post("/webhooks/endstop", json={}, headers=headers)).status_code == 401
    [asked] = (await sam.ok("GET", run_path(run_id)))["pending"]
    assert (asked["id"], asked["arguments"]) == (item, {"number": "1042", "cents": 6000})
    approvals = [await each.post(run_path(run_id, "/approve"), json={"id": item}) for each in (ann, gia, sam)]
    assert [each.status_code for each in approvals] == [403, 404, 202]
    assert (await answer(ann, sent))["parsed"] == "Your refund is on its way."

    # A second refund would pass the cap, so nobody is asked. The customer sees none of the inside.
    assert await chat(ann, "So did order 1043.") == "I'm sorry, but I can't refund that."
    outside, inside = [(await each.get(run_path(run_id, "/journal"))).text for each in (ann, sam)]
    for secret in ("read_order", "10000 cents at most", "cost_usd", '"sam"'):
        assert secret in inside and secret not in outside

    # One tenant's quota is spent, and only the operator can give it more.
    lower = {"name": "acme", "labels": {"tenant": "acme"}, "usd": 0.001, "period": "month", "replaces": "monthly"}
    await operator.ok("POST", "/agents/v1/quotas", lower)
    for state in ("nearly spent", "spent"):
        await service.says(rf"staff of acme: the quota 'acme' is {state}, with \$\S+ of \$0.0010. It begins anew at")
    assert await chat(bob, "Hello?") == {"category": "quota_spent"}
    assert await chat(other_ann, "Hello?") == "What is the number of your order?"
    assert (await sam.post("/agents/v1/quotas", json=lower | {"usd": 50})).status_code == 403
    await operator.ok("POST", "/agents/v1/quotas", lower | {"usd": 50})
    assert await chat(bob, "Hello?") == "What is the number of your order?"

    # A quota that has no tenant is the operator's news.
    shared = {"name": "each", "per": "customer", "usd": 0.0001, "period": "day"}
    await operator.ok("POST", "/agents/v1/quotas", shared)
    await service.says("To the operator: the quota 'each' for customer 'bob' is spent")
    await operator.ok("DELETE", "/agents/v1/quotas/each")

    # Each invoice has its tenant's calls, and agrees with its quota.
    bills = []
    for staff, calls in ((sam, 9), (gia, 3)):

        async def bill_and_use(staff=staff):
            [status] = (await staff.ok("GET", "/agents/v1/quotas"))["quotas"]
            return await staff.ok("GET", MONTH), *status["used"]

        bill, use = await eventually(
            bill_and_use, lambda found, calls=calls: found[0]["model_calls"] == calls and not found[1]["calls"]
        )
        bills.append(await staff.ok("GET", MONTH))
        assert bills[-1]["usd"] == pytest.approx(use["usd"]) and use["usd"] > 0 and not bill["is_final"]
    assert [(await each.get(MONTH)).status_code for each in (ann, nobody)] == [403, 401]

    # Erasure takes one customer of one tenant, and leaves the invoice as it was.
    assert (await bob.delete("/customers/ann")).status_code == 403
    assert await sam.ok("DELETE", "/customers/ann") == {"erased": 1}
    await eventually(lambda: sam.get(run_path(run_id)), lambda response: response.status_code == 404)
    assert [(await each.get(run_path("help"))).status_code for each in (ann, bob, other_ann)] == [401, 200, 200]
    assert [await staff.ok("GET", MONTH) for staff in (sam, gia)] == bills

    service.process.send_signal(signal.SIGINT)
    await service.says("Finished server process")
    assert "Traceback" not in service.output and service.output.count("awaits you") == 1
