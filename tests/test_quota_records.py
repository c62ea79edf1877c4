from datetime import UTC, datetime

import pytest

from endstop import ConfigError, Quota
from endstop.quotas.book import Book
from endstop.quotas.records import period_around


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({}, "Give the quota 'q' a limit"),
        ({"usd": 5}, "needs a period"),
        ({"usd": -1, "period": "day"}, "usd must be a number"),
        ({"usd": float("nan"), "period": "day"}, "usd must be a number"),
        ({"usd": 5, "period": "day", "timezone": "Mars/Base"}, "no time zone"),
        ({"usd": 5, "period": "day", "when_spent": "ask"}, "when_spent is"),
        ({"tokens_per_minute": 0}, "tokens_per_minute must be"),
        ({"max_concurrent_calls": 1, "period": "day"}, "for a cap on money"),
        ({"max_concurrent_calls": 1, "per": "a b"}, "`per` is the name of a label"),
        ({"max_concurrent_calls": 1, "labels": {"tenant": 1}}, "The label 'tenant'"),
    ],
)
def test_a_malformed_quota_is_refused(given, why):
    with pytest.raises(ConfigError, match=why):
        Quota("q", **given)


@pytest.mark.parametrize(
    ("period", "timezone", "moment", "start", "end"),
    [
        ("month", "UTC", "2028-02-29T23:59", "2028-02-01T00:00", "2028-03-01T00:00"),
        ("month", "Asia/Tokyo", "2026-12-31T15:00", "2026-12-31T15:00", "2027-01-31T15:00"),
        ("day", "Europe/Paris", "2027-03-28T12:00", "2027-03-27T23:00", "2027-03-28T22:00"),
    ],
)
def test_a_period_goes_from_one_local_midnight_to_another(period, timezone, moment, start, end):
    moment, start, end = (datetime.fromisoformat(each).replace(tzinfo=UTC) for each in (moment, start, end))
    assert period_around(Quota("q", usd=1, period=period, timezone=timezone), moment) == (start, end)


ACME = {"tenant": "acme"}
QUOTAS = {
    "monthly": {"per": "tenant"},
    "free": {"labels": {"plan": "free"}},
    "large": {"labels": {"plan": "large"}, "per": "tenant", "replaces": "monthly"},
    "customers": {"labels": ACME, "per": "customer"},
    "users": {"per": "user"},
}


@pytest.mark.parametrize(
    ("fixed", "chosen", "held"),
    [
        (ACME | {"plan": "large"}, {"topic": "tax"}, {"large=acme"}),
        (ACME, {"plan": "large"}, {"monthly=acme", "large=acme"}),
        (ACME | {"plan": "free"}, {"plan": "large"}, {"monthly=acme", "free="}),
        (ACME, {"customer": "c7"}, {"monthly=acme", "customers=c7"}),
        (ACME, {"user": "ann", "plan": "free"}, {"monthly=acme"}),
        (ACME | {"user": "ann"}, {"customer": "c7"}, {"monthly=acme", "users=ann"}),
        ({"user": "ann"}, ACME, {"users=ann"}),
        ({}, ACME, set()),
    ],
)
def test_a_label_that_a_confined_caller_chose_lifts_no_quota_and_spends_none_of_anothers(fixed, chosen, held):
    book = Book("", [Quota(name, usd=1, period="day", **given) for name, given in QUOTAS.items()])
    assert sorted(each.key for each in book.holding(fixed | chosen, fixed)) == sorted(held)
