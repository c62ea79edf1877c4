"""Receiving a worker's webhook in a FastAPI app of one's own."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import standardwebhooks
from fastapi import HTTPException, Request
from pydantic import ValidationError

from endstop.notifications.receivers import keys_of
from endstop.notifications.records import Notification

# In bytes. Anyone can post to the route, and the body has to be read before its signature can be checked.
LARGEST_BODY = 1_000_000


def signed_with(secret: str | Sequence[str]) -> Callable[[Request], Awaitable[Notification]]:
    """Return a FastAPI dependency that gives a route the `Notification` that a worker's `Webhook` has posted.

    A request gets a 401 unless it was signed with `secret`, or with one of a list, within the last five minutes.
    One whose body is over 1,000,000 bytes gets a 413.

    Raises:
        ConfigError: A secret is malformed.
    """
    verifiers = [standardwebhooks.Webhook(key) for key in keys_of(secret)]

    def is_signed(body: bytes, headers: dict[str, str]) -> bool:
        for verifier in verifiers:
            with suppress(standardwebhooks.WebhookVerificationError, ValueError):
                verifier.verify(body, headers, json_parse=False)
                return True
        return False

    async def notification(request: Request) -> Notification:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > LARGEST_BODY:
                raise HTTPException(413, f"A notification has at most {LARGEST_BODY:,} bytes.")
        if not is_signed(bytes(body), dict(request.headers)):
            raise HTTPException(401, "The signature is missing, wrong or too old.")
        try:
            return Notification.model_validate_json(body)
        except ValidationError:
            raise HTTPException(422, "This is no notification that this version of Endstop knows.") from None

    return notification
