"""What the routes of one app share. None of it needs to be the same process's from one request to the next."""

from dataclasses import dataclass, field

from fastapi import Request

from endstop.api.auth import Authenticator
from endstop.api.new_chats import NewChats
from endstop.api.streams import Streams
from endstop.client import Client
from endstop.exceptions import ConfigError, ServerError
from endstop.records.limits import FILE_LIMIT
from endstop.runs.reading import sharing

# What a body needs besides a file.
ROOM = 1_000


@dataclass
class Service:
    authenticator: Authenticator
    streams: Streams
    agents: frozenset[str]
    temporal_ui: str | None
    max_body_bytes: int
    client: Client | None
    close_after: float | None = None
    new_chats: NewChats = field(default_factory=NewChats)

    def idle_limit(self, asked: float | None) -> float | None:
        """The `close_after` of a conversation that begins here. A caller may only shorten the operator's."""
        return min(filter(None, (asked, self.close_after)), default=None)

    @property
    def max_file_bytes(self) -> int:
        """The largest file that fits in a body, as base64."""
        return max(0, min(FILE_LIMIT, (self.max_body_bytes - ROOM) * 3 // 4))

    async def connected(self) -> Client:
        """At the first request, since a mounted app is told of no start-up.

        Requests that come together get one client, because only the callers of one client share their reads.
        """
        try:
            self.client = self.client or await sharing.share(id(self), Client.connect, since=sharing.ANY_TIME)
        except ConfigError as error:  # It is no fault of the caller's.
            raise ServerError(str(error)) from None
        return self.client


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
