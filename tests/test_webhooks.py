"""A worker's receivers: which are refused, what one post makes of each answer, and when the next is due."""

import base64
import logging
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from endstop import ConfigError, EndstopPlugin, Webhook
from endstop.notifications import receivers, tries
from endstop.notifications.posting import Poster
from endstop.notifications.tries import Fault, Taken
from tests.support.receiver import SECRET, receiving

URL = "http://127.0.0.1:1/hidden"
NOW = datetime(2026, 12, 1, tzinfo=UTC)
TAKEN = Taken("ntf_1", '{"run_id": "blåbær.2"}', 0, NOW)


def secret_of(key):
    return "whsec_" + base64.b64encode(key).decode()


def tell(notification, channel=""):
    pass


def generate(notification):
    yield


@pytest.mark.parametrize(
    ("notify", "why"),
    [
        (lambda: [Webhook("127.0.0.1/hidden", secret=SECRET)], "must be like https://"),
        (lambda: [Webhook("ftp://127.0.0.1/hidden", secret=SECRET)], "must be like https://"),
        (lambda: [Webhook("http://me:hidden/1@127.0.0.1", secret=SECRET)], "must be like https://"),
        (lambda: [Webhook(URL + "\n", secret=SECRET)], "must be like https://"),
        (lambda: [Webhook(URL, secret=None)], "Make one with"),
        (lambda: [Webhook(URL, secret=[])], "Make one with"),
        (lambda: [Webhook(URL, secret="hidden" * 8)], "Make one with"),
        (lambda: [Webhook(URL, secret=[SECRET, "whsec_hidden!"])], "Make one with"),
        (lambda: [Webhook(URL, secret=secret_of(b"k" * 23))], "24 to 64 bytes"),
        (lambda: [Webhook(URL, secret=SECRET, on="ended")], "is a list of any of 'asked', 'settled', 'ended'"),
        (lambda: [Webhook(URL, secret=SECRET, on=["finished"])], "is a list of any of"),
        (lambda: [Webhook(URL, secret=SECRET, on=[])], "is a list of any of"),
        (lambda: [Webhook(URL, secret=SECRET, name=URL)], "A webhook's name is"),
        (lambda: Webhook(URL, secret=SECRET), "is a list of webhooks and functions"),
        (lambda: [URL], r"URLs as Webhook\("),
        (lambda: [Webhook(URL, secret=SECRET)] * 2, "both called '127.0.0.1-"),
        (lambda: [tell, partial(tell, channel="hidden")], "both called 'tests.test_webhooks.tell'"),
        (lambda: [lambda: None], "must take one argument"),
        (lambda: [generate], "is a generator"),
    ],
)
def test_a_malformed_receiver_is_refused_and_not_quoted(notify, why):
    with pytest.raises(ConfigError, match=why) as refusal:
        EndstopPlugin(notify=notify())
    assert "hidden" not in str(refusal.value)


def test_a_receiver_keeps_its_name_when_its_secrets_change():
    first = Webhook("http://me:hidden@127.0.0.1:1/hidden?key=hidden", secret=SECRET)
    assert Webhook("http://me:new@127.0.0.1:1/hidden?key=hidden", secret=secret_of(b"k" * 24)).name == first.name
    assert Webhook("http://me:hidden@127.0.0.1:1/other?key=hidden", secret=SECRET).name != first.name
    assert "hidden" not in repr(first)
    assert list(receivers.by_name([[].append, Webhook(URL, secret=SECRET, name="crm")])) == ["list.append", "crm"]


async def test_a_post_is_signed_by_each_secret_and_only_a_2xx_delivers_it(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    newer = secret_of(b"n" * 64)
    async with receiving() as receiver:
        url = receiver.url.replace("//", "//me:hidden@") + "/hidden?key=hidden"
        with closing(Poster(Webhook(url, secret=[newer, SECRET]), at_once=2)) as poster:

            async def answered(status, **headers):
                receiver.answer, receiver.headers = lambda _: status, headers
                return await poster.send(TAKEN)

            assert [await answered(status) for status in (200, 202, 204)] == [None] * 3
            assert await answered(404) == Fault("It answered 404.")
            assert await answered(410) == Fault("It answered 410.", is_final=True)
            assert await answered(429, **{"Retry-After": "120"}) == Fault("It answered 429.", retry_after=120)
            assert await answered(503, **{"Retry-After": "soon"}) == Fault("It answered 503.")
            assert await answered(307, Location="/moved") == Fault("It answered 307. Redirects aren't followed.")
            monkeypatch.setattr(tries, "TIMEOUT", 0.2)
            assert await answered(None) == Fault("It didn't answer in time.")
            monkeypatch.setattr(tries, "TIMEOUT", 20)
    with closing(Poster(Webhook(url, secret=SECRET), at_once=1)) as poster:
        refused = await poster.send(TAKEN)
    assert refused.reason.startswith("It couldn't be reached: ")
    assert "hidden" not in refused.reason + caplog.text

    assert {(post.path, post.body.decode()) for post in receiver.posts} == {("/hidden?key=hidden", TAKEN.body)}
    first = receiver.posts[0]
    assert [first.is_signed_with(each) for each in (SECRET, newer, secret_of(b"x" * 32))] == [True, True, False]
    assert not first._replace(body=first.body + b" ").is_signed_with(SECRET)
    assert first.headers["authorization"] == "Basic " + base64.b64encode(b"me:hidden").decode()
    assert (first.headers["webhook-id"], first.headers["content-type"]) == ("ntf_1", "application/json")


def test_tries_come_soon_at_first_and_go_on_for_three_days():
    times, fault = [NOW], Fault("It answered 503.")
    while due_at := tries.next_try_at(TAKEN._replace(tries=len(times) - 1), fault, times[-1]):
        times.append(due_at)
    assert times[4] - NOW <= timedelta(seconds=30)
    assert times[-1] - NOW == timedelta(days=3)
    assert 30 < len(times) < 45
    assert tries.next_try_at(TAKEN, fault._replace(retry_after=600), NOW) == NOW + timedelta(minutes=10)
    assert tries.next_try_at(TAKEN, fault._replace(retry_after=1e30), NOW) == NOW + timedelta(days=3)
    assert tries.next_try_at(TAKEN, fault._replace(is_final=True), NOW) is None
