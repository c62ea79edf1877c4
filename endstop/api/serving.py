"""An app on uvicorn, in a thread of its own, so that no tool in the same process can stall it."""

import logging
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI

from endstop import background
from endstop.api import connections
from endstop.exceptions import ConfigError

# How long requests get to finish when the server stops. Streams end at once.
DRAIN = 10


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, UnicodeError, TypeError) as error:
        raise ConfigError(f"The API can't listen on {host}:{port}: {error}. Change --port or --host.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def served(app: FastAPI, listener: socket.socket, *, access_log: bool = False) -> Iterator[Future[None]]:
    """Serve for as long as the block lasts. The future is done early only if the server has failed."""
    service = getattr(app.state, "service", None)

    class Connection(connections.Connection):
        most = connections.most_connections(service.streams.most if service else 0)

    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=access_log,
        server_header=False,
        timeout_graceful_shutdown=DRAIN,
    )
    logging.getLogger("uvicorn.access").addFilter(_is_no_probe)
    server = uvicorn.Server(config)
    serving = background.submit(server.serve([listener]), thread="endstop-api")
    try:
        while not (server.started or serving.done()):
            time.sleep(0.005)
        yield serving
    finally:
        if service:
            service.streams.close()
        server.should_exit = True
        serving.result()


def _is_no_probe(record: logging.LogRecord) -> bool:
    """Probes come every few seconds, and would drown the log."""
    return "/health" not in (record.args or ())
