"""`GET /health` for a worker. It has threads of its own, so a tool that blocks the loop can't fail it."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from endstop import background
from endstop.client import Client
from endstop.exceptions import ConfigError
from endstop.runs.reading.patience import is_reachable
from endstop.worker import Worker


class Health:
    def __init__(self) -> None:
        self._started: tuple[Client, Worker] | None = None

    def started(self, client: Client, worker: Worker) -> None:
        self._started = client, worker

    async def report(self) -> dict[str, str]:
        """The body of the answer. Only the state `polling` is healthy."""
        if not self._started:
            return {"state": "starting"}
        client, worker = self._started
        if not worker.is_running:
            return {"state": "draining"}
        # A worker that has lost its server goes on trying, and shows no sign of it.
        if not await is_reachable(client.temporal):
            return {"state": "server_unreachable"}
        if problems := worker._problems():  # noqa: SLF001
            return {"state": problems[0].state, "reason": " ".join(each.reason for each in problems)}
        return {"state": "polling"}

    @contextmanager
    def served(self, host: str, port: int) -> Iterator[str]:
        """Answer for as long as the block lasts. Gives the URL."""
        try:
            server = _Server(host, port, self)
        except (OSError, UnicodeError) as error:
            fix = "Change --health-port or --health-host."
            raise ConfigError(f"The health check can't listen on {host}:{port}: {error}. {fix}") from None
        with server:
            threading.Thread(target=server.serve_forever, args=(0.1,), name="health", daemon=True).start()
            try:
                yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}/health"
            finally:
                server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int, health: Health) -> None:
        self.health = health
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Request)


class _Request(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(ConnectionError):  # The prober gave up.
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/health":
            self.send_error(404)
            return
        # Not on the worker's own event loop, which may be what is stuck.
        report = background.submit(self.server.health.report(), thread="endstop-health").result()
        body = json.dumps(report).encode() + b"\n"
        self.send_response(200 if report["state"] == "polling" else 503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""
