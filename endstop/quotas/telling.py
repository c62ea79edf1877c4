"""Notifications of a cap on money that is nearly or wholly spent. Each is told once for a period and a cap."""

from collections.abc import Iterable
from datetime import datetime

from sqlalchemy import Connection

from endstop.notifications import outbox, subscriptions
from endstop.notifications.outbox import Happening
from endstop.notifications.records import Notification, NotificationType
from endstop.quotas.book import Allowance
from endstop.quotas.records import NANOS_PER_USD, period_around

PERCENTS: dict[NotificationType, int] = {"quota_nearly_spent": 80, "quota_spent": 100}


def tell(connection: Connection, changes: Iterable[tuple[Allowance, int | None, int]], now: datetime) -> None:
    """Each allowance comes with what had been spent of it before, if that is known, and what is spent now."""
    news = [
        _notification(type, allowance, spent, now)
        for allowance, before, spent in changes
        for type, percent in PERCENTS.items()
        if allowance.cap is not None and (-1 if before is None else before) < allowance.cap * percent // 100 <= spent
    ]
    # A quota belongs to no task queue, so each receiver is told once, whichever queues it serves.
    for each in subscriptions.one_for_each_receiver(connection, PERCENTS) if news else ():
        happenings = (
            Happening("", each.task_queue, (told.quota, sorted(told.labels.items()), told.limit, told.resets_at), told)
            for told in news
        )
        outbox.add(connection, happenings, [each])


def _notification(type: NotificationType, allowance: Allowance, spent: int, now: datetime) -> Notification:
    return Notification(
        id="",
        type=type,
        time=now,
        run_id="",
        kind="quota",
        agent="",
        labels=allowance.labels,
        quota=allowance.quota.name,
        limit=allowance.quota.usd,
        used=spent / NANOS_PER_USD,
        resets_at=period_around(allowance.quota, now)[1],
    )
