"""Posting a notification to a webhook."""

import asyncio
import logging
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus

import httpx2
import standardwebhooks

from endstop.models.connection import client_options
from endstop.models.errors import retry_after
from endstop.notifications import tries
from endstop.notifications.receivers import Webhook, url_and_keys
from endstop.notifications.tries import Fault, Taken
from endstop.threads import Threads

# The seconds for which a server may be silent, within those that the whole try gets.
SILENCE = 15.0
# A body is read only so that its connection can be used again. A longer one isn't worth that.
LONGEST_BODY = 10_000

# The HTTP library logs the URL of each request, and many a webhook's URL is its secret.
_is_posting = ContextVar("is_posting", default=False)
logging.getLogger(httpx2.__name__).addFilter(lambda _: not _is_posting.get())


class Poster:
    """It has threads of its own. The event loop's look up host names for models too, and a look-up may hang.

    Building one loads the certificates, which takes a moment.
    """

    def __init__(self, webhook: Webhook, at_once: int) -> None:
        self._url, keys = url_and_keys(webhook)
        self._signers = [standardwebhooks.Webhook(key) for key in keys]
        self._http = httpx2.Client(timeout=SILENCE, mounts=client_options(self._url)["mounts"])
        self._threads = Threads("endstop-webhook", most=at_once)

    async def send(self, taken: Taken) -> Fault | None:
        try:
            async with asyncio.timeout(tries.TIMEOUT):
                return await self._threads.run(partial(self._post, taken))
        except (TimeoutError, httpx2.TimeoutException):
            return Fault("It didn't answer in time.")
        except httpx2.ConnectError as error:
            return Fault(f"It couldn't be reached: {error}")
        except Exception as error:  # The message may quote the request.
            return Fault(f"The request failed with {type(error).__name__}.")

    def close(self) -> None:
        self._http.close()

    def _post(self, taken: Taken) -> Fault | None:
        _is_posting.set(True)
        now, body = datetime.now(UTC), taken.body.encode()
        headers = {
            "content-type": "application/json",
            "user-agent": "endstop",
            "webhook-id": taken.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": " ".join(signer.sign(taken.id, now, body) for signer in self._signers),
        }
        with self._http.stream("POST", self._url, content=body, headers=headers, follow_redirects=False) as response:
            with suppress(httpx2.HTTPError, ValueError):
                if response.status_code == 204 or int(response.headers.get("content-length", "")) <= LONGEST_BODY:
                    for _ in response.iter_raw():
                        pass
            return _fault_in(response)


def _fault_in(response: httpx2.Response) -> Fault | None:
    if response.is_success:
        return None
    status = response.status_code
    reason = f"It answered {status}." + (" Redirects aren't followed." if response.has_redirect_location else "")
    return Fault(reason, retry_after(response.headers) or 0, is_final=status == HTTPStatus.GONE)
