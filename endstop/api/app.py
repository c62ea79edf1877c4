"""`create_app`: the routes, behind the gate."""

from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from endstop.api import cors, errors, outside
from endstop.api.ag_ui import route as ag_ui
from endstop.api.auth import Auth, Authenticator
from endstop.api.gate import Gate
from endstop.api.new_chats import new_chats
from endstop.api.routes import (
    controls,
    deleting,
    files,
    notifications,
    overview,
    pages,
    quotas,
    reading,
    relatives,
    session,
    starting,
)
from endstop.api.service import Service
from endstop.api.streams import Streams
from endstop.client import Client
from endstop.exceptions import ConfigError
from endstop.records.budget import Duration, count, seconds
from endstop.tools.base import check_name

ROUTERS = (
    session.router,
    starting.router,
    overview.router,
    reading.router,
    relatives.router,
    files.router,
    controls.router,
    ag_ui.router,
    deleting.router,
    notifications.router,
    quotas.router,
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The gate authenticates, so no route says that it takes a token. Nor does one say what the outside lacks."""
        document = super().openapi()
        for schema in document["components"]["schemas"].values():
            if inside := outside.inside_fields(schema.get("title", "")):
                schema["required"] = [name for name in schema.get("required", ()) if name not in inside]
        document["components"]["securitySchemes"] = {"bearer": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"bearer": []}]
        return document


def create_app(
    client: Client | None = None,
    *,
    auth: Auth | None = None,
    token: str | None = None,
    agents: Collection[str] = (),
    hosts: Collection[str] | None = None,
    origins: Collection[str] = (),
    temporal_ui: str | None = None,
    max_body_bytes: int = 20_000_000,
    max_streams: int = 500,
    max_stream_duration: Duration = 900,
    close_after: Duration | None = None,
    suggestions: Mapping[str, Sequence[str]] | None = None,
    chat_context: Mapping[str, Any] | None = None,
) -> FastAPI:
    """Return the HTTP API and the console as an ASGI app, to serve or to mount under any prefix.

    Args:
        client: By default `Client.connect()`, at the first request.
        auth: A function, sync or async, from a Starlette request to a `Principal`, or to None to refuse it.
        token: A bearer token that may do everything.
        agents: The names that the console offers, besides those of recent runs.
        hosts: The only names that a request's `Host` may have. By default any.
        origins: Those whose pages may call the API with a bearer token, such as "https://shop.example".
        temporal_ui: The address of the Temporal UI, for the console's links.
        max_streams: Streams, and waits for a result, at once. One confinement gets a quarter of them.
        max_stream_duration: After this a stream ends, and its reader reconnects and is authenticated anew.
        close_after: A conversation that begins through this app closes by itself once it has been idle for so long.
        suggestions: For each agent's name, the first messages that the console suggests in a new chat.
        chat_context: What the console's "Context" field holds in a new chat. A confined caller has its own instead.

    Raises:
        ConfigError: There is neither `auth` nor `token`, or an argument is malformed.
    """
    if not isinstance(client, Client | None):
        raise ConfigError("`client` is an endstop.Client. Wrap Temporal's own, as in Client(temporal_client).")
    if any(isinstance(names, str) for names in (agents, hosts, origins)):
        raise ConfigError("`agents`, `hosts` and `origins` are lists of names.")
    if temporal_ui is not None and not str(temporal_ui).startswith(("http://", "https://")):
        raise ConfigError(f"The Temporal UI's address begins with http:// or https://, unlike {temporal_ui!r:.80}.")
    service = Service(
        Authenticator(auth, token),
        Streams(count(max_streams, "max_streams"), seconds(max_stream_duration, "max_stream_duration")),
        frozenset(check_name(name, "An agent") for name in agents),
        temporal_ui,
        count(max_body_bytes, "max_body_bytes"),
        client,
        None if close_after is None else seconds(close_after, "close_after"),
        new_chats(suggestions, chat_context),
    )
    app = _App(
        title="Endstop",
        version=version("endstop"),
        openapi_url="/v1/openapi.json",
        docs_url=None,  # Those pages load their scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    app.add_middleware(Gate, service=service, hosts=hosts)
    cors.allow(app, origins)  # Added after the gate, it comes before it: a browser's preflight has no token.
    errors.handle_errors(app)
    for router in ROUTERS:
        app.include_router(router, prefix="/v1", responses=errors.DOCUMENTED)
    app.include_router(pages.router)
    return app
