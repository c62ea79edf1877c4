"""The quotas' statements, on lines and calls that are made up."""

import itertools
import time
from datetime import UTC, datetime

import pytest

from endstop import ConfigError, Quota, QuotaUse, Usage
from endstop.database import engines, ledger, schema, urls
from endstop.quotas import store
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


def payer(uid, labels=ACME):
    return Payer(uid, f"run-{uid}", "", "desk", "turn", Account(attempt="step", labels=labels))


def bill(transact, uid, usd, source=Source.SETTLED, *, labels=ACME, ago=0, tokens=0):
    usage = None if usd is None else Usage(input_tokens=tokens, cost_usd=usd)
    line = Line(payer(uid, labels), 0, time.time() - ago, "m", usage, source)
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
