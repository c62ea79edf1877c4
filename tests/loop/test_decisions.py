"""Stale and racing decisions, sent to any run of a family: see `family.py`."""

from collections import Counter, defaultdict
from dataclasses import replace
from random import Random

import pytest

from endstop.loop import admission, approvals, asks, decisions
from endstop.loop.versions import VERSIONS, latest
from endstop.records import signals
from tests.loop.family import Family
from tests.support.quick import examples

RUNS = 60
TODAY = (latest().number,) * 3


def families(versions, count):
    family = None
    for seed in range(count):
        yield (family := Family(Random(seed), versions, earlier=family if seed % 2 else None).run())


def what_ran_was_approved(family):
    for run_id, call_id, arguments in family.paid:
        last = [event for id, event in family.events("decided") if id == run_id and event.id.split("-")[0] == call_id]
        assert family.sent[last[-1].token].allows == arguments, "A call ran with arguments that its approver never saw."


def the_runs_agree(family):
    """Every run that settles one asking settles it by the same decision."""
    amounts = {(id, event.pending.id): event.pending.arguments["n"] for id, event in family.events("asked")}
    verdicts = defaultdict(set)
    for id, event in family.events("decided"):
        if event.decision != "withdrawn":
            verdicts[event.id.rpartition(".")[2], amounts[id, event.id]].add((event.decision, event.token))
    assert all(len(each) == 1 for each in verdicts.values()), "Two runs settled one item in different ways."


def every_decision_is_answered(family):
    """In the journal of the run that it was sent to, unless that ended before it could take the signal."""
    answers = {(id, event.token) for kind in ("decided", "signal_refused") for id, event in family.events(kind)}
    for token, sent in family.sent.items():
        untaken = [each.data["token"] for each in family.members[sent.run_id].mailbox if hasattr(each, "data")]
        assert (sent.run_id, token) in answers or token in untaken, "A decision got no answer."


def an_approval_runs_or_is_reported(family):
    reported = {(id, event.token) for id, event in family.events("approval_unused")}
    paid = [arguments for _, _, arguments in family.paid]
    # A run that gave up on a sub-agent can't know what ran there, and its result for that call says so.
    results = [(id, event.result) for id, event in family.events("tool_ended")]
    unknown = tuple(f"{id}/{result.call_id}/" for id, result in results if result.status == "outcome_unknown")
    for id, event in family.events("decided"):
        if event.decision == "approved" and not f"{id}/{event.id.replace('.', '/')}".startswith(unknown):
            ran = family.sent[event.token].allows in paid
            assert ran != ((id, event.token) in reported), "An approval was lost in silence, or reported though it ran."


def a_decision_in_time_beats_the_clock(family):
    asked = {(id, event.pending.id): event.pending for id, event in family.events("asked")}
    expired = {(id, event.id) for id, event in family.events("decided") if event.decision == "expired"}
    edits = {sent.seen.arguments["n"] for sent in family.sent.values() if getattr(sent.signal, "arguments", None)}
    for sent in family.sent.values():
        # While an edit is being checked, the item takes no other decision, and the edit may then be refused.
        if (key := (sent.run_id, sent.seen.id)) in expired and sent.seen.arguments["n"] not in edits:
            assert sent.at >= asked[key].expires_at.timestamp() - 1e-5, "An item expired after it was decided."
    for _, event in family.events("decided"):
        if (sent := family.sent.get(event.token)) and sent.signal.sent_at:
            assert sent.at <= sent.seen.expires_at.timestamp() + 1e-5, "A late decision was accepted."


CHECKS = (
    what_ran_was_approved,
    the_runs_agree,
    every_decision_is_answered,
    an_approval_runs_or_is_reported,
    a_decision_in_time_beats_the_clock,
)


def test_what_was_approved_is_what_runs_and_an_accepted_decision_stands():
    reached = Counter()
    for family in families(TODAY, examples(RUNS)):
        for check in CHECKS:
            check(family)
        reached.update(f"{event.decision} at {id.count('/')}" for id, event in family.events("decided"))
        reached.update(f"paid at {id.count('/')}" for id, _, _ in family.paid)
        reached.update(event.reason for _, event in family.events("approval_unused"))
        reasons = " ".join(event.reason for _, event in family.events("signal_refused"))
        reached.update(
            part for part in ("not pending", "already denied", "yet to take", "not taken") if part in reasons
        )
    if examples(RUNS) == RUNS:  # Otherwise the checks could hold only because the world is too tame.
        words = latest().words
        assert reached.keys() >= {
            *(f"{what} at {depth}" for what in ("paid", "denied", "expired", "withdrawn") for depth in range(3)),
            *(
                "not pending",
                "already denied",
                "yet to take",
                "not taken",
                "denied",
                words.ended_first,
                words.asked_again,
            ),
        }


@pytest.mark.parametrize("versions", [(2, 3, 3), (3, 2, 3), (3, 3, 2)], ids=str)
def test_runs_of_two_versions_pass_decisions_between_them(versions):
    paid_at = set()
    for family in families(versions, 8):
        paid_at |= {id.count("/") for id, _, _ in family.paid}
        assert not [event for _, event in family.events("signal_refused") if event.signal == "relay"]
        assert all("-" in event.pending.id for id, event in family.events("asked") if versions[id.count("/")] == 3)
    assert paid_at == {0, 1, 2}


def settle_below_too(patch):
    """A sub-agent takes a decision itself, and goes on telling its parent that it defers."""
    receive = decisions.receive

    def alone(state, decision, **options):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(asks, "defers", lambda state: False)
            return receive(state, decision, **options)

    patch.setattr(decisions, "receive", alone)


SABOTAGES = {
    what_ran_was_approved: lambda patch: patch.setitem(VERSIONS, 3, replace(VERSIONS[3], names_askings=False)),
    the_runs_agree: settle_below_too,
    every_decision_is_answered: lambda patch: patch.setattr(decisions, "_log_refusal", lambda state, *rest: state),
    an_approval_runs_or_is_reported: lambda patch: patch.setattr(approvals, "child_ended", lambda state, *rest: state),
    a_decision_in_time_beats_the_clock: lambda patch: patch.setattr(decisions, "_time_is_up", decisions._expire),
}


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_each_check_fails_under_a_sabotage(check, monkeypatch):
    SABOTAGES[check](monkeypatch)
    with pytest.raises(AssertionError, match=r"^(A|An|Two) \w+ "):
        for family in families(TODAY, RUNS):
            check(family)


@pytest.mark.parametrize(
    ("name", "data"), [("steer", {"text": "Hi.", "id": "s1"}), ("relay", {"id": "", "defers": True})]
)
def test_version_2_goes_on_refusing_a_field_that_it_did_not_know(name, data):
    refused = admission.read_signal(VERSIONS[2], signals.Received(name, data | {"token": "t"}))
    assert refused == signals.Malformed(signal=name, reason=f"{[*data][1]}: Extra inputs are not permitted")
    assert admission.read_signal(latest(), signals.Received(name, data)).name == name
