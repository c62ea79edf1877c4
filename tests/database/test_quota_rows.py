"""The quotas' statements, on lines and calls that are made up."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from endstop import ConfigError, Quota, QuotaUse, Usage
from endstop.database import engines, ledger, schema, urls
from endstop.database.notification_tables import notifications
from endstop.database.quota_tables import reservations
from endstop.notifications import subscriptions
from endstop.quotas import book, counting, reserving, store, waking
from endstop.quotas.calls import Amounts, QuotaCall
from endstop.quotas.records import nanos, period_around
from endstop.quotas.reserving import Exchange
from endstop.records.ledger import Line, Payer, Source
from endstop.records.steps import Account
from endstop.runs.billing import rows

pytestmark = pytest.mark.slow

ACME, GLOBEX = {"tenant": "acme", "user": "ann"}, {"tenant": "globex"}
MONTHLY = Quota("monthly", per="tenant", usd=10, period="month")


@pytest.fixture
def transact(database_url):
    schema.prepare(url := urls.chosen(None, database_url), "default", "1")
    return lambda work, *args: engines.transact(url, lambda connection: work(connection, *args), writes=True)


def payer(uid, labels=ACME, fixed=None):
    return Payer(uid, f"run-{uid}", "", "desk", "turn", Account(attempt="step", labels=labels, fixed_labels=fixed))


def bill(transact, uid, usd, source=Source.SETTLED, *, labels=ACME, fixed=None, ago=0, tokens=0):
    usage = None if usd is None else Usage(input_tokens=tokens, cost_usd=usd)
    line = Line(payer(uid, labels, fixed), 0, time.time() - ago, "m", usage, source)
    transact(rows.write, [(line, labels.get("tenant", ""))], ())


def spent(transact, labels=None):
    return {(each.quota.name, use.value): use.usd for each in transact(store.statuses, labels) for use in each.used}


def test_what_is_used_agrees_with_the_ledger_whenever_the_quota_and_the_lines_come(transact):
    bill(transact, "earlier month", 100, ago=32 * 86_400)
    bill(transact, "deleted", 1)
    bill(transact, "unlabelled", 0.5, labels={})
    bill(transact, "under way", 3, Source.UNDER_WAY)
    transact(ledger.forget, ["deleted"])
    for quota in (MONTHLY, Quota("all", usd=50, period="day"), Quota("users", per="user", usd=5, period="month")):
        transact(store.write, quota)
    assert spent(transact) == {("all", None): 4.5, ("monthly", "acme"): 4, ("users", "ann"): 3}

    bill(transact, "under way", 2)
    for uid, order in enumerate(itertools.permutations([Source.GUESS, Source.UNDER_WAY, Source.SETTLED])):
        for source in order * 2:
            bill(transact, str(uid), source.value / 500, source, labels=GLOBEX)
    bill(transact, "unsent", 7, Source.UNDER_WAY)
    bill(transact, "unsent", None)
    bill(transact, "late", 100, ago=32 * 86_400)
    transact(ledger.forget, ["under way"])
    transact(store.write, Quota("users", per="user", usd=2, period="month"))
    assert spent(transact) == {
        ("all", None): 4.1,
        ("monthly", "acme"): 3,
        ("monthly", "globex"): 0.6,
        ("users", "ann"): 2,
    }
    everyone, monthly, users = transact(store.statuses, ACME)
    assert users.used == (QuotaUse(value="ann", usd=2, is_spent=True),)
    assert monthly.quota == MONTHLY and datetime.now(UTC) < everyone.resets_at <= monthly.resets_at


def test_a_quota_that_is_replaced_counts_on_and_holds_again(transact):
    own = Quota("acme", labels={"tenant": "acme"}, usd=20, period="month", replaces="monthly")
    with pytest.raises(ConfigError, match="there is no such quota"):
        transact(store.write, own)
    transact(store.write, MONTHLY)
    transact(store.write, own)
    with pytest.raises(ConfigError, match="would replace itself"):
        transact(store.write, Quota("monthly", per="tenant", usd=10, period="month", replaces="acme"))
    bill(transact, "a", 15)
    assert spent(transact) == spent(transact, ACME) == {("acme", None): 15}
    assert (spent(transact, GLOBEX), spent(transact, {})) == ({("monthly", "globex"): 0}, {})
    assert (transact(store.remove, "acme"), transact(store.remove, "acme")) == (True, False)
    assert spent(transact) == {("monthly", "acme"): 15}


def test_chosen_labels_count_alike_before_and_after_a_quota_is_set(transact):
    for uid in ("stranger", "deleted stranger"):
        bill(transact, uid, 4, fixed={"user": "ann"})
    for uid in ("staff", "deleted staff"):
        bill(transact, uid, 1, fixed={"tenant": "acme"})
    transact(ledger.forget, ["deleted stranger", "deleted staff"])
    transact(store.write, MONTHLY)
    transact(store.write, Quota("own", labels={"tenant": "acme"}, per="user", usd=50, period="month"))
    transact(store.write, Quota("users", per="user", usd=50, period="month"))
    assert spent(transact) == {("monthly", "acme"): 2, ("own", "ann"): 5, ("users", "ann"): 4}
    bill(transact, "later stranger", 4, fixed={"user": "ann"})
    bill(transact, "later staff", 1, fixed={"tenant": "acme"})
    assert spent(transact) == {("monthly", "acme"): 3, ("own", "ann"): 10, ("users", "ann"): 8}


def test_a_cap_begins_anew_when_its_period_turns_over(transact, monkeypatch):
    transact(store.write, MONTHLY)
    bill(transact, "a", 10)
    assert verdicts(transact, asking("b")) == ["Spent"]
    _, turn = period_around(MONTHLY, datetime.now(UTC))

    class NextMonth(datetime):
        @classmethod
        def now(cls, zone):
            return turn

    for module in (counting, reserving, store):
        monkeypatch.setattr(module, "datetime", NextMonth)
    assert verdicts(transact, asking("b")) == ["Granted"]
    bill(transact, "late", 5)
    bill(transact, "b", 2, ago=time.time() - turn.timestamp() - 1)
    [status] = transact(store.statuses, ACME)
    assert status.used == (QuotaUse(value="acme", usd=2),) and status.resets_at > turn


def asking(uid, usd=1, *, labels=ACME, priority=3, since=0, tokens=0, if_lost=0, is_priced=True):
    whose = payer(uid, labels)
    call = QuotaCall(whose.id_of(0), labels, priority, since, is_priced, whose, None)
    return call, Amounts(nanos(usd), tokens, 1, nanos(if_lost))


def verdicts(transact, *waiting, worker="here", **more):
    given = Exchange(worker, waiting, is_in_line=True, **more)
    return [type(each).__name__ for each in transact(reserving.exchange, given, transact(book.read))]


def everything(transact, table):
    return transact(lambda connection: connection.execute(table.select()).all())


def test_reservations_make_a_call_wait_and_only_spending_refuses_it(transact, monkeypatch):
    for queue in ("one", "another"):
        told = {"receiver": ["quota_nearly_spent", "quota_spent"]}
        transact(subscriptions.renew, queue, told, datetime.now(UTC))
    transact(store.write, Quota("monthly", per="tenant", usd=10, period="month", when_spent="wait"))
    calls = asking("a", 9), asking("b", 9), asking("c"), asking("d", labels=GLOBEX), asking("e", is_priced=False)
    assert verdicts(transact, *calls) == ["Granted", "Granted", "NoRoom", "Granted", "Unpriced"]
    bill(transact, "a", 2)
    bill(transact, "d", None, labels=GLOBEX)
    bill(transact, "b", 7, Source.UNDER_WAY)
    assert verdicts(transact, asking("c")) == ["NoRoom"]

    # The worker of "b" says what it may cost, and is then lost.
    with monkeypatch.context() as patch:
        patch.setattr(reserving, "LEASE", timedelta(seconds=-1))
        verdicts(transact, renewed=[asking("b", 9, if_lost=8)])
    assert verdicts(transact, asking("c"), heed_lapses=False) == ["NoRoom"]
    for _ in ("before its run's history tells of it", "after"):
        assert verdicts(transact, asking("c")) == ["Spent"]
        assert transact(store.statuses, ACME)[0].used == (QuotaUse(value="acme", usd=9, lost_usd=1, is_spent=True),)
        bill(transact, "b", 7, Source.HEARTBEAT)
    assert everything(transact, reservations) == []
    bodies = [json.loads(row.body) for row in everything(transact, notifications)]
    assert sorted((each["type"], each["used"], each["labels"]) for each in bodies) == [
        ("quota_nearly_spent", 9, {"tenant": "acme"}),
        ("quota_spent", 10, {"tenant": "acme"}),
    ]

    transact(store.write, Quota("globex", labels=GLOBEX, usd=20, period="month", replaces="monthly"))
    assert transact(waking.take) == []
    transact(store.write, Quota("acme", labels={"tenant": "acme"}, usd=20, period="month", replaces="monthly"))
    assert [each.run_id for each in transact(waking.take)] == ["run-c"]
    assert verdicts(transact, asking("c")) == ["Granted"]


def test_rates_go_by_priority_and_then_by_age_across_workers(transact):
    transact(store.write, Quota("pace", per="tenant", tokens_per_minute=1_000, max_concurrent_calls=2))
    assert verdicts(transact, asking("a"), asking("b"), asking("old", since=1)) == ["Granted", "Granted", "NoRoom"]
    assert verdicts(transact, asking("urgent", priority=1, since=9), worker="there") == ["NoRoom"]
    verdicts(transact, released=[asking("a")[0], asking("b")[0]], worker="third")
    assert verdicts(transact, asking("old", since=1)) == ["NoRoom"]
    later = asking("urgent", priority=1, since=9), asking("new", since=2)
    assert verdicts(transact, *later, worker="there") == ["Granted", "NoRoom"]
    assert verdicts(transact, asking("old", since=1, tokens=10)) == ["Granted"]
    for uid in ("urgent", "old", "old"):
        bill(transact, uid, 0, tokens=500, ago=300)
    assert transact(store.statuses, ACME)[0].used == (QuotaUse(value="acme", tokens=1_000),)
    assert verdicts(transact, asking("new", since=2), worker="there") == ["NoRoom"]


def test_workers_that_reserve_and_bill_at_once_pass_the_cap_by_less_than_a_call(transact):
    transact(store.write, MONTHLY)
    transact(store.write, Quota("all", usd=1_000, period="month"))

    def work(name):
        for number in itertools.count():
            match verdicts(transact, asking(uid := f"{name} {number}", 3), worker=name):
                case ["Granted"]:
                    bill(transact, uid, 3)
                case ["Spent"]:
                    return

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, "abcdef"))
    assert spent(transact) == {("all", None): 12, ("monthly", "acme"): 12}
