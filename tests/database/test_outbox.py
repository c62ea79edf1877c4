"""The notifications' tables, on generated rows."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import sqlalchemy as sql

from endstop import ConfigError, Notification, SyncClient
from endstop.client import reader_of
from endstop.database import notification_tables as tables
from endstop.notifications import failed, outbox, subscriptions
from endstop.notifications.notifier import Notifier
from endstop.notifications.outbox import Happening, Outbox, Outcome
from tests.api.harness import api  # noqa: F401
from tests.cli.conftest import cli  # noqa: F401
from tests.database.marks import on_sqlite
from tests.support.databases import rows

CRM = Outbox("main", "crm", ["ended"])


def ago(**how_long):
    return datetime.now(UTC) - timedelta(**how_long)


def ended(run_id, time=None, task_queue="main", type="ended"):
    notification = Notification(id="", type=type, time=time or ago(), run_id=run_id, kind="run", agent="shop")
    return Happening(f"uid of {run_id}", task_queue, 1, notification)


class Tables:
    def __init__(self, client):
        self.client, self.write = client, reader_of(client).database.write

    async def subscribe(self, since, **types):
        await self.write(partial(subscriptions.renew, task_queue="main", types=types, since=since))

    async def add(self, *happenings):
        await self.write(lambda to: outbox.add(to, happenings, subscriptions.to(to, ["main", "other"])))

    async def take(self, most=100, of=CRM):
        return await self.write(partial(of.take, most=most))

    async def record(self, outcomes):
        await self.write(partial(outbox.record, outcomes=list(outcomes)))

    async def set(self, table, **values):
        await self.write(lambda connection: connection.execute(table.update().values(values)))

    async def failed(self, **options):
        return [each async for each in self.client.failed_notifications(**options)]


def runs_of(taken):
    return sorted(Notification.model_validate_json(each.body).run_id for each in taken)


async def test_a_notification_is_added_once_lent_to_one_worker_and_sent_again_if_it_was_never_recorded(client):
    await (db := Tables(client)).subscribe(ago(hours=1), crm=["ended"], chat=["asked", "ended"])
    await db.subscribe(ago(), crm=["ended"])  # A later worker doesn't move its beginning.
    wanted = [ended(f"run-{number:02}", ago(minutes=30)) for number in range(40)]
    unwanted = [ended("before", ago(hours=2)), ended("elsewhere", task_queue="other"), ended("item", type="asked")]
    await asyncio.gather(db.add(*wanted, *unwanted), db.add(*reversed(wanted)))
    taken = [each for some in await asyncio.gather(*(db.take(12) for _ in range(5))) for each in some]
    assert runs_of(taken) == [each.notification.run_id for each in wanted]
    assert runs_of(await db.take(of=Outbox("main", "chat", ["asked"]))) == ["item"]

    lost, unfinished, slow, *delivered = taken
    await db.record(map(Outcome, [slow, *delivered]))
    await db.record([Outcome(slow, "A second worker's try failed.", ago())])
    await db.write(partial(outbox.give_back, unfinished=[unfinished]))
    await db.add(*wanted)
    assert (await db.take(), await db.failed()) == ([unfinished], [])
    lent = tables.notifications.update().where(tables.notifications.c.id == lost.id).values(due_at=ago())
    await db.write(lambda connection: connection.execute(lent))
    assert await db.take() == [lost]

    await db.write(partial(outbox.forget, uids=[each.uid for each in wanted]))
    assert [row.uid for row in await rows(client, tables.notifications)] == ["uid of item"]


async def test_failed_ones_are_listed_and_sent_again_and_nothing_stays_for_ever(client, monkeypatch, caplog):
    monkeypatch.setattr(failed, "PAGE", 2)
    await (db := Tables(client)).subscribe(ago(days=60), crm=["ended"])
    same_time = ago(minutes=1)
    await db.add(ended("new"), *(ended(f"run-{n}", same_time) for n in range(4)), ended("too old", ago(days=31)))
    first, *others = await db.take()
    outcomes = [Outcome(first, "Later.", ago(hours=-1)), *(Outcome(each, "Gone.") for each in others)]
    await db.record(outcomes * 2)
    found = await db.failed(receiver="crm")
    assert (found[0].run_id, sorted(each.id for each in found)) == ("new", sorted(each.taken.id for each in outcomes))
    facts = sorted((each.tries, each.fault, each.next_try_at is None) for each in found)
    assert facts == [(1, "Gone.", True)] * 4 + [(1, "Later.", False)]
    assert await db.failed(receiver="chat") == []
    assert await db.write(CRM.longest_wait) > 0

    assert [await client.resend_notifications(ids) for ids in ([], ["unknown"], [first.id], [first.id])] == [0, 0, 1, 0]
    assert await client.resend_notifications(receiver="chat") == 0
    [again] = await db.take()
    assert (again.id, again.body, again.tries, again.queued_at > first.queued_at) == (first.id, first.body, 0, True)
    with pytest.raises(ConfigError, match="as a list"):
        await client.resend_notifications(first.id)

    async def tidy():
        await Notifier(reader_of(client).database, "other", []).tidy()

    await db.set(tables.subscriptions, seen_at=ago(hours=71))
    await tidy()
    assert sorted(each.tries for each in await db.failed()) == [0, 1, 1, 1, 1]  # It is listed until it is delivered.
    await db.set(tables.subscriptions, seen_at=ago(hours=73))
    await tidy()
    await db.add(ended("after it had gone"))
    assert sorted(each.fault for each in await db.failed()) == ["Gone."] * 4 + [outbox.ABANDONED]
    assert "Notifications for crm have been given up: 1." in caplog.text
    assert await client.resend_notifications() == 0
    await db.subscribe(ago(), crm=["ended"])
    assert await client.resend_notifications([first.id]) == 1

    await db.set(tables.notifications, happened_at=ago(days=31))
    await tidy()
    assert await rows(client, sql.select(tables.notifications.c.id)) == [(first.id,)]  # It has yet to be tried.


@on_sqlite
async def test_the_cli_http_and_the_blocking_client_list_and_resend(client, api, cli):  # noqa: F811
    await (db := Tables(client)).subscribe(ago(hours=1), crm=["ended"])
    await db.add(*(ended(f"[bold]run-{n}", ago(seconds=n)) for n in range(5)))
    await db.record(Outcome(each, "It answered 410.") for each in await db.take())
    ids = [each.id for each in await db.failed()]

    served = api()
    operator, path = served.caller(), "/v1/notifications"
    page = await operator.ok("GET", f"{path}/failed?limit=3")
    rest = await operator.ok("GET", f"{path}/failed", params={"cursor": page["next"], "receiver": "crm"})
    assert ([each["id"] for each in page["notifications"] + rest["notifications"]], rest["next"]) == (ids, None)
    for query in ("cursor=1", "reciever=crm", "receiver=%00"):
        assert (await operator.get(f"{path}/failed?{query}")).status_code == 422
    assert (await operator.post(f"{path}/resend", json={"id": ids[0]})).status_code == 422
    for token, statuses in {"acme": [403, 403], "customer": [403, 403], "viewer": [200, 403]}.items():
        http = served.caller(token)
        answers = await http.get(f"{path}/failed"), await http.post(f"{path}/resend", json={})
        assert [answer.status_code for answer in answers] == statuses
    assert await operator.ok("POST", f"{path}/resend", {"ids": ids[:1]}) == {"count": 1}

    def with_no_event_loop():
        blocking = SyncClient(client)
        return blocking.resend_notifications(ids[1:2]), [
            each.id for each in blocking.failed_notifications() if each.tries
        ]

    assert await asyncio.to_thread(with_no_event_loop) == (1, ids[2:])

    listed = await cli("notifications", "failed", "--limit", "3")
    assert all(each in listed.out for each in (ids[0], ids[2], "[bold]run-2", "given up", "It answered 410."))
    assert (ids[3] in listed.out, "There are more" in listed.err) == (False, True)
    assert [each["id"] for each in (await cli("notifications", "failed", "--json")).json_lines] == ids
    assert "Say which" in (await cli("notifications", "resend")).err
    partly = await cli("notifications", "resend", ids[0], ids[2])
    assert (partly.status, "1 notification will be" in partly.err, "Left out: 1 id" in partly.err) == (1, True, True)
    assert (await cli("notifications", "resend", "--all", "--json")).json == {"count": 2}
    assert len(await db.take()) == 5
