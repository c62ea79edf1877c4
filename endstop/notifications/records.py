"""What a receiver is told, and what is known of a notification that it didn't take."""

from datetime import datetime
from typing import Literal, get_args

from endstop.records.data import Data, added

NotificationType = Literal["asked", "settled", "ended", "quota_nearly_spent", "quota_spent"]
TYPES: tuple[NotificationType, ...] = get_args(NotificationType)


class Notification(Data):
    """An item was asked or settled, a run or a turn ended, or a quota's money is nearly or wholly spent.

    It has none of the run's text: read that by `run_id`.

    Attributes:
        id: The same each time that this is sent, so that a receiver can skip a repeat.
        time: When it happened. Notifications may arrive in another order.
        run_id: The run or the conversation. For a sub-agent's item it is the topmost run, where that is decided.
        kind: What `run_id` is, or "turn" if one turn of that conversation has ended. For "quota" there is no run, so
            `run_id` and `agent` are empty.
        agent: The agent that the run was started with.
        labels: The run's, or those of all the runs that share the quota.
        item_id: For "asked" and "settled": the `id` of the `Pending`.
        item_kind: For "asked": the `kind` of the `Pending`.
        decision: For "settled": "approved", "denied", "answered", "expired" or "withdrawn".
        ending: For "ended": "success", or the error's category.
        message_ids: For a turn: the messages that it answered.
        quota: For a quota: its name. `limit` and `used` are then US dollars, and it begins anew at `resets_at`.
    """

    id: str
    type: NotificationType
    time: datetime
    run_id: str
    kind: Literal["run", "conversation", "turn", "undo", "quota"]
    agent: str
    labels: dict[str, str] = {}  # noqa: RUF012
    item_id: str | None = None
    item_kind: str | None = None
    decision: str | None = None
    ending: str | None = None
    message_ids: tuple[str, ...] = ()
    quota: str | None = added(None)
    limit: float | None = added(None)
    used: float | None = added(None)
    resets_at: datetime | None = added(None)


class FailedNotification(Notification):
    """A notification that its receiver hasn't taken.

    Attributes:
        receiver: The webhook's `name`, or the function's module and name.
        tries: How many have failed since it was last queued. One that was sent again has none at first.
        fault: Why the last try failed.
        next_try_at: None if it has been given up.
    """

    receiver: str
    task_queue: str
    tries: int
    fault: str
    next_try_at: datetime | None
