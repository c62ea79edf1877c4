"""The notifications that failed. A receiver hears of every tenant, so no confined caller may ask about them."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from endstop.api.access import Caller, Controller, Inspector
from endstop.api.errors import RefusedError
from endstop.api.routes.overview import Limit
from endstop.client import reader_of
from endstop.database import needed
from endstop.notifications.records import FailedNotification

router = APIRouter(tags=["notifications"])


class _OfReceiver(BaseModel):
    # A misspelt field must not mean every notification.
    model_config = ConfigDict(extra="forbid")

    receiver: str | None = Field(default=None, description="Only those of the receiver that has this name.")


class FailedQuery(_OfReceiver):
    limit: Limit = 50
    cursor: str | None = Field(default=None, description="The `next` of the page before.")


class Resending(_OfReceiver):
    ids: list[str] | None = Field(default=None, description="By default every failed notification.")


class FailedNotifications(BaseModel):
    notifications: list[FailedNotification]
    next: str | None


class Resent(BaseModel):
    count: int


@router.get("/notifications/failed")
async def list_failed_notifications(caller: Inspector, query: Annotated[FailedQuery, Query()]) -> FailedNotifications:
    """A page of the notifications that a receiver hasn't taken, the latest first."""
    _refuse_if_confined(caller)
    database = needed(reader_of(caller.client).database, "Listing notifications")
    from endstop.notifications import failed

    found, following = await failed.page(database, query.receiver, query.limit, query.cursor)
    return FailedNotifications(notifications=found, next=following)


@router.post("/notifications/resend", status_code=202)
async def resend_notifications(caller: Controller, body: Resending) -> Resent:
    """Have failed notifications sent again now, and tried for three more days."""
    _refuse_if_confined(caller)
    return Resent(count=await caller.client.resend_notifications(body.ids, receiver=body.receiver))


def _refuse_if_confined(caller: Caller) -> None:
    if caller.principal.is_confined:
        raise RefusedError(403, "Notifications are the operator's, so a confined caller can't reach them.")
