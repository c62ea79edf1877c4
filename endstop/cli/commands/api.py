"""The commands that serve the HTTP API and the console: `serve`, and `dev` with a worker beside it."""

import asyncio
import ipaddress
import logging
import os
import secrets
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from endstop import interrupts
from endstop.agent.registry import Registry
from endstop.cli import logs
from endstop.cli.commands.serve import LOOPBACK, SOURCES, LogFormat, LogLevel, run_worker
from endstop.cli.connection import address, connect, database_name
from endstop.cli.display.output import say
from endstop.cli.loading import load_agents
from endstop.cli.options import Artifacts, TaskQueue, duration_option, given, read_object
from endstop.exceptions import ConfigError, how_to_install
from endstop.files import checking
from endstop.loading import load_object

if TYPE_CHECKING:
    from endstop.client import Client

log = logging.getLogger("endstop.api")

PORT = 8400
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")
# Of a token that other machines can try to guess.
SHORTEST_TOKEN = 16

Port = Annotated[int, typer.Option("--port", min=0, max=65_535, metavar="PORT", help="0 takes a free one.")]
Suggestions = Annotated[
    list[str] | None,
    typer.Option("--suggest", metavar="AGENT=TEXT", help="A first message for the console to suggest. Repeatable."),
]
ChatContext = Annotated[
    str | None, typer.Option(metavar="JSON", help="The context that the console fills in for a new chat, or @FILE.")
]


def serve(
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = LOOPBACK,
    port: Port = PORT,
    auth: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Maps a request to a Principal, or to None.")
    ] = None,
    agents: Annotated[
        list[str] | None, typer.Option("--agent", metavar="NAME", help="An agent for the console to offer. Repeatable.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None, typer.Option("--allow-host", metavar="NAME", help="A name for the Host header. Repeatable.")
    ] = None,
    allowed_origins: Annotated[
        list[str] | None,
        typer.Option("--allow-origin", metavar="ORIGIN", help="Its pages may call the API. Repeatable."),
    ] = None,
    temporal_ui: Annotated[str | None, typer.Option(metavar="URL", help="For the console's links.")] = None,
    max_body_bytes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Of a request, with its files. By default 20000000.")
    ] = None,
    max_streams: Annotated[int | None, typer.Option(min=1, metavar="N", help="At once. By default 500.")] = None,
    max_stream_duration: Annotated[
        float | None, duration_option("After this a stream's reader must reconnect. By default 15m.")
    ] = None,
    close_after: Annotated[
        float | None, duration_option("A conversation that begins here closes after this much idleness.")
    ] = None,
    suggestions: Suggestions = None,
    chat_context: ChatContext = None,
    task_queue: TaskQueue = None,
    artifacts: Artifacts = None,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Serve the HTTP API and the console, until SIGTERM or Ctrl-C."""
    _check_extra()
    from endstop import telemetry
    from endstop.api import create_app, serving

    logs.configure(log_format, log_level)
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    function: Any = load_object(auth) if auth else None
    if auth and not callable(function):
        raise ConfigError(f"--auth names a function from a request to a Principal, not {type(function).__name__}.")
    token, is_local = os.environ.get("ENDSTOP_API_TOKEN") or None, _is_loopback(host)
    if not is_local and not (token or auth):
        raise ConfigError(f"To listen on {host!r}, set ENDSTOP_API_TOKEN or give --auth.")
    if not is_local and token and len(token) < SHORTEST_TOKEN:
        raise ConfigError(f"To listen on {host!r}, ENDSTOP_API_TOKEN must have {SHORTEST_TOKEN} characters or more.")
    new_token = None if token or auth else secrets.token_urlsafe(24)
    app = create_app(
        auth=function,
        token=token or new_token,
        agents=agents or (),
        hosts=[*LOCAL_NAMES, host, *(allowed_hosts or ())] if is_local or allowed_hosts else None,
        origins=allowed_origins or (),
        temporal_ui=temporal_ui,
        close_after=close_after,
        **_new_chats(suggestions, chat_context),
        **given(max_body_bytes=max_body_bytes, max_streams=max_streams, max_stream_duration=max_stream_duration),
    )

    async def run(listener: socket.socket) -> None:
        telemetry.configure()
        service = app.state.service
        service.client = client = await connect(task_queue)
        client.artifacts, service.temporal_ui = artifacts, temporal_ui or _local_ui()
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        # The earlier handlers are back before the drain, so that a second signal ends the process at once.
        with (
            serving.served(app, listener, access_log=True) as ended,
            interrupts.handled(lambda *_: loop.call_soon_threadsafe(stop.set)),
        ):
            ended.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(stop.set))
            log.info("Starting runs on the task queue %s at %s.", client.task_queue, address(client))
            log.info("The database is %s.", database_name(client))
            _say_link(listener, new_token)
            await asyncio.gather(checking.warm_up(), stop.wait())
        log.info("Stopped.")

    with serving.listen(host, port) as listener:
        asyncio.run(run(listener))


def dev(
    sources: Annotated[list[str] | None, SOURCES] = None,
    task_queue: TaskQueue = None,
    port: Port = PORT,
    suggestions: Suggestions = None,
    chat_context: ChatContext = None,
) -> None:
    """Start the local server and the Temporal UI, and a worker and the console for any agents that are given."""
    from endstop import server
    from endstop.worker import Worker

    new_chats = _new_chats(suggestions, chat_context)
    agents = load_agents(sources or ())
    names = list(Registry(agents).names)

    async def develop() -> None:
        client = await connect(task_queue)
        local = None if server.is_configured() else server.running_local()
        say(f"Server       {address(client)}{'' if local else ' (configured, so no local one is started)'}")
        if local:
            say(f"Temporal UI  {local.ui_url or 'off'}")
        say(f"Database     {database_name(client)}")
        if not agents:
            say("Worker       none: name a file of agents, as in `endstop dev agents.py`")
            say("Console      none: it comes with a worker, or by itself from `endstop serve`")
            return
        say(f"Worker       {', '.join(names)}, on the task queue {client.task_queue}")
        logs.configure()
        with ExitStack() as stack:
            try:
                _start_console(stack, client, names, port, new_chats)
            except ConfigError as error:  # The worker starts all the same.
                say(f"Console      off. {error}")
            await run_worker(build, ", ".join(names), LOOPBACK, None)

    def build(client: "Client") -> Worker:
        return Worker(client, agents, task_queue=task_queue)

    asyncio.run(develop())


def _new_chats(suggestions: list[str] | None, context: str | None) -> dict[str, Any]:
    """The two flags as the arguments of `create_app`."""
    by_agent: dict[str, list[str]] = {}
    for agent, _, text in (each.partition("=") for each in suggestions or ()):
        if not text.strip():
            raise ConfigError(f"--suggest takes AGENT=TEXT, as in 'desk=Where is my order?', not {agent!r:.80}.")
        by_agent.setdefault(agent, []).append(text)
    return {"suggestions": by_agent, "chat_context": read_object(context, "--chat-context")}


def _start_console(
    stack: ExitStack, client: "Client", agents: Sequence[str], port: int, new_chats: dict[str, Any]
) -> None:
    _check_extra()
    from endstop.api import create_app, serving

    token = os.environ.get("ENDSTOP_API_TOKEN")
    new_token = None if token else secrets.token_urlsafe(24)
    app = create_app(
        client, token=token or new_token, agents=agents, hosts=LOCAL_NAMES, temporal_ui=_local_ui(), **new_chats
    )
    try:
        listener = stack.enter_context(serving.listen(LOOPBACK, port))
    except ConfigError:
        listener = stack.enter_context(serving.listen(LOOPBACK, 0))
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
    stack.enter_context(serving.served(app, listener))
    _say_link(listener, new_token)


def _check_extra() -> None:
    try:
        import endstop.api  # noqa: F401
    except ImportError:
        raise ConfigError(f"The HTTP API and the console need more packages. {how_to_install('serve')}") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _local_ui() -> str | None:
    from endstop import server

    local = None if server.is_configured() else server.running_local()
    return local.ui_url if local else None


def _say_link(listener: socket.socket, new_token: str | None) -> None:
    """A browser sends no fragment, so the token reaches no log. One that was configured is never printed."""
    from endstop.api.serving import url_of

    say(f"Console      {url_of(listener)}/{f'#token={new_token}' if new_token else ''}")
