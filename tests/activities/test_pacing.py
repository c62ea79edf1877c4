"""The pacing of model calls: whole fleets in simulation, and one worker's queue."""

import asyncio
import math

import pytest

from endstop import Usage
from endstop.activities.pacing.pacer import Pacer
from endstop.activities.pacing.queue import CallQueue, WaitingCall
from endstop.activities.resources import limits, outages
from endstop.models import ModelError
from endstop.models.rate_limits import Demand, Reading
from endstop.records.outcomes import Postponed
from tests.activities.fleet import Fleet, Run
from tests.support.provider import RateLimit

SMALL = Demand(2_000)
EMPTY = {"tokens": Reading("tokens", limit=300_000, remaining=0)}


def with_chats(fleet):
    """Plays, and gives the longest wait of another tenant's calls at priority 1."""
    chats = [fleet.start(Run(calls=1, priority=1, tenant="quiet"), at) for at in range(10, 280, 15)]
    fleet.play()
    return max(chat.waits[0] for chat in chats)


@pytest.mark.parametrize(
    ("limit", "options", "runs"),
    [
        ({"tokens": 300_000}, {}, {}),
        ({"tokens": 300_000}, {"workers": 1}, {}),
        ({"tokens": 300_000}, {"workers": 8}, {}),
        ({"tokens": 300_000}, {"first_byte": 8, "reply": 30}, {}),
        ({"tokens": 300_000}, {}, {"runs": 40, "tokens": 20_000}),
        ({"tokens": 300_000}, {"is_anthropic": True}, {"tokens": 400_000, "cached": 398_000}),
        ({"requests": 150}, {}, {}),
    ],
    ids=["three workers", "one", "eight", "slow replies", "large calls", "cached prompts", "requests a minute"],
)
def test_with_headers_a_fleet_uses_the_limit_and_leaves_room_for_urgent_calls(limit, options, runs):
    fleet = Fleet(RateLimit(**limit), **options)
    fleet.flood(**runs)
    assert with_chats(fleet) < 10
    assert fleet.share(*limit) > 0.95
    assert (fleet.refused < fleet.served / 5, fleet.taken_for_outage) == (True, 0)


@pytest.mark.parametrize("limit", [{"tokens": 300_000}, {"requests": 150}])
def test_with_bare_refusals_it_finds_the_pace(limit):
    fleet = Fleet(RateLimit(**limit, is_bare=True))
    fleet.flood()
    assert with_chats(fleet) < 10
    assert fleet.share(*limit) > 0.85
    assert (fleet.refused < fleet.served / 5, fleet.taken_for_outage) == (True, 0)


def test_a_limit_on_output_is_paced_by_what_replies_have_written():
    fleet = Fleet(RateLimit(output_tokens=75_000), is_anthropic=True, reply=10)
    fleet.flood(output=500)
    fleet.play()
    assert fleet.last_served_at < 330  # The limit allows no less than 300 s.
    assert fleet.refused < fleet.served / 5


@pytest.mark.parametrize("tokens", [100_000, 250_000])
def test_other_workers_small_calls_leave_room_for_a_large_one(tokens):
    fleet = Fleet(RateLimit(300_000))
    fleet.flood(runs=150, tokens=10_000)
    large = fleet.start(Run(calls=1, tokens=tokens, tenant="other"), at=60)
    fleet.play()
    assert large.waits[0] < fleet.last_served_at / 2
    assert fleet.share() > 0.9


def test_a_stray_refusal_holds_no_other_call_back():
    pacer = Pacer()
    pacer.served(first := pacer.send(SMALL, 3, now=0), now=0)
    pacer.ended(first, Usage(), now=0)
    assert pacer.refused(pacer.send(SMALL, 3, now=1), retry_after=30, memory=90, now=1)
    assert pacer.wait(SMALL, 3, now=1) < 0.5
    assert pacer.refused(pacer.send(SMALL, 3, now=2), retry_after=30, memory=90, now=2)
    assert (pacer.wait(SMALL, 3, now=2), pacer.wait(SMALL, 1, now=2) <= 0) == (30, True)


def test_an_endpoint_that_has_stopped_serving_is_no_queue():
    pacer = Pacer()
    pacer.served(first := pacer.send(SMALL, 3, now=0), now=0)
    pacer.ended(first, Usage(), now=0)
    verdicts = [pacer.refused(pacer.send(SMALL, 3, now), None, memory=90, now=now) for now in (10, 89, 91)]
    assert (verdicts, pacer.wait(SMALL, 3, now=91)) == ([True, True, False], 0)


@pytest.mark.parametrize(
    ("demand", "remaining", "requests_left", "is_too_large"),
    [
        (Demand(50_000), 0, 9, True),
        (Demand(50_000, repeated=48_000), 0, 9, False),
        (Demand(33_000), 5_000, 9, False),
        (Demand(33_000), 28_000, 9, True),
        (Demand(25_000), 30_000, 9, True),
        (Demand(25_000), 30_000, 0, False),
        (Demand(5_000), 30_000, 9, False),
    ],
)
def test_a_refused_call_is_too_large_only_if_nothing_else_explains_it(demand, remaining, requests_left, is_too_large):
    ticket = (pacer := Pacer()).send(demand, 3, now=0)
    meters = {"input": Reading("input tokens", 30_000, remaining), "requests": Reading("requests", 10, requests_left)}
    pacer.hear(ticket, meters, now=0)
    assert (pacer.exceeded_by(ticket) is not None) == is_too_large


def used_up(now=0):
    pacer = Pacer()
    pacer.hear(ticket := pacer.send(SMALL, 3, now), EMPTY, now)
    pacer.refused(ticket, None, memory=0, now=now)
    return pacer


def test_calls_go_by_priority_then_tenant_then_age_and_none_waits_for_another_endpoint():
    queue, pacer, free = CallQueue(), used_up(), Pacer()
    places = {"a2": (3, "a", 2), "c": (4, "c", 0), "a3": (3, "a", 3), "b": (3, "b", 9), "a1": (3, "a", 1)}
    names = {WaitingCall(pacer, SMALL, *place): name for name, place in (places | {"d": (1, "d", 9)}).items()}
    for call in (*names, other := WaitingCall(free, SMALL, 5, "a", 9)):
        queue.add(call)
    assert (queue.pop(now=0), queue.pop(now=0)) == (other, pytest.approx(0.6))
    assert [names[queue.pop(now=60)] for _ in names] == ["d", "a1", "b", "a2", "a3", "c"]
    assert queue.pop(now=60) == math.inf


def test_a_small_call_doesnt_overtake_a_large_one():
    queue, pacer = CallQueue(), used_up()
    queue.add(large := WaitingCall(pacer, Demand(200_000), 3, "", 0))
    queue.add(WaitingCall(pacer, SMALL, 3, "", 1))
    assert (queue.pop(now=30), queue.pop(now=40)) == (pytest.approx(10), large)


async def test_a_full_queue_turns_away_the_longest_line_and_never_the_urgent_call(monkeypatch):
    monkeypatch.setattr(limits, "MOST_WAITING", 3)
    worker, pacer, away = limits.ModelLimits(), used_up(now=asyncio.get_running_loop().time() + 600), asyncio.Queue()

    async def wait(name, priority, since):
        async with worker.admitted(WaitingCall(pacer, SMALL, priority, name[0], since), 600, lambda: None) as given:
            away.put_nowait((name, isinstance(given, Postponed) and given.limited))

    calls = [("a1", 3), ("a2", 3), ("a3", 3), ("b1", 3), ("u1", 1)]
    tasks = [asyncio.create_task(wait(name, priority, since)) for since, (name, priority) in enumerate(calls)]
    assert [await away.get(), await away.get()] == [("a3", True), ("a2", True)]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_the_probe_goes_by_priority_and_then_by_turns(monkeypatch):
    known, refusal = outages.Outages(), ModelError("transient", "Down.")

    async def probe_among(*places):
        """They all come before the probe is due, and the one that gets it is refused."""
        with monkeypatch.context() as frozen:
            frozen.setattr(outages, "time", type("Clock", (), {"monotonic": lambda: 0}))
            known.refused("endpoint", None, refusal)
            known._known["endpoint"].next_probe_at = 0.01
            waits = (known.wait_to_probe("endpoint", place, place, 90, lambda reason: None) for place in places)
            [prober] = [place for place, reason in zip(places, await asyncio.gather(*waits), strict=True) if not reason]
        known.end_call("endpoint", prober)
        return prober

    for _ in range(outages.REFUSALS):
        known.refused("endpoint", None, refusal)
    assert await probe_among((4, "a"), (3, "a"), (1, "u"), (3, "b")) == (1, "u")
    assert [await probe_among((3, "a"), (3, "b"), (4, "c")) for _ in range(3)] == [(3, "a"), (3, "b"), (3, "a")]
