"""The commands that serve a task queue: `worker` and `model-worker`."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from endstop.agent.registry import Registry
from endstop.cli import logs
from endstop.cli.connection import address, connect, database_name
from endstop.cli.loading import load_agents
from endstop.cli.options import Artifacts, TaskQueue, duration_option, given
from endstop.exceptions import ConfigError
from endstop.models.routing import check_model
from endstop.notifications.receivers import MAKING_A_SECRET, Webhook
from endstop.records.models import DISPATCH

if TYPE_CHECKING:
    from endstop.client import Client
    from endstop.worker import Worker

log = logging.getLogger("endstop.worker")

LOOPBACK = "127.0.0.1"
WEBHOOK_SECRET = "ENDSTOP_WEBHOOK_SECRET"
SOURCES = typer.Argument(metavar="FILE_OR_MODULE", help="Every module-level AgentConfig is served.")

ModelCalls = Annotated[int | None, typer.Option(min=1, metavar="N", help="Model calls at once.")]
ModelRate = Annotated[float | None, typer.Option(metavar="N", help="Model calls that may start in a second.")]
Drain = Annotated[float | None, duration_option("How long running steps get after SIGTERM. By default 30s.")]
Heartbeat = Annotated[float | None, duration_option("How often an activity sends a heartbeat. By default 4s.")]
HealthPort = Annotated[
    int | None, typer.Option(min=0, max=65_535, metavar="PORT", help="Answer GET /health on this port.")
]
HealthHost = Annotated[str, typer.Option(metavar="HOST", help="The address that /health listens on.")]
LogFormat = Annotated[logs.Format, typer.Option(help="Logs go to stderr.")]
LogLevel = Annotated[logs.Level, typer.Option(help="The least that is logged.")]


def worker(
    sources: Annotated[list[str], SOURCES],
    task_queue: TaskQueue = None,
    max_concurrent_steps: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Model and tool calls at once. By default 200.")
    ] = None,
    max_concurrent_model_calls: ModelCalls = None,
    model_calls_per_second: ModelRate = None,
    max_cached_runs: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Runs kept in memory. By default 1000.")
    ] = None,
    max_cached_bytes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The memory for those runs. By default 256000000.")
    ] = None,
    drain_timeout: Drain = None,
    heartbeat_interval: Heartbeat = None,
    heartbeat_timeout: Annotated[
        float | None, duration_option("With no heartbeat for this long, a worker must claim its step. By default 8s.")
    ] = None,
    artifacts: Artifacts = None,
    notify: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help=f"Post items and endings here, signed with {WEBHOOK_SECRET}. Repeatable."),
    ] = None,
    health_port: HealthPort = None,
    health_host: HealthHost = LOOPBACK,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Serve agents until SIGTERM or Ctrl-C, then drain."""
    from endstop.worker import Worker

    logs.configure(log_format, log_level)
    agents = load_agents(sources)
    names = ", ".join(Registry(agents).names)
    options = given(
        max_concurrent_steps=max_concurrent_steps,
        max_concurrent_model_calls=max_concurrent_model_calls,
        model_calls_per_second=model_calls_per_second,
        max_cached_runs=max_cached_runs,
        max_cached_bytes=max_cached_bytes,
        drain_timeout=drain_timeout,
        heartbeat_interval=heartbeat_interval,
        heartbeat_timeout=heartbeat_timeout,
        artifacts=artifacts,
        notify=_webhooks(notify) if notify else None,
    )

    def build(client: "Client") -> Worker:
        return Worker(client, agents, task_queue=task_queue, **options)

    asyncio.run(run_worker(build, names, health_host, health_port))


def _webhooks(urls: list[str]) -> list[Webhook]:
    """While the secret is rotated, the variable holds several, with spaces between them."""
    if not (secrets := os.environ.get(WEBHOOK_SECRET, "").split()):
        raise ConfigError(f"--notify signs what it sends with {WEBHOOK_SECRET}, which isn't set. {MAKING_A_SECRET}")
    return [Webhook(url, secret=secrets) for url in dict.fromkeys(urls)]


def model_worker(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Agents reach it as the model dispatch/NAME.")],
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="MODEL", help="By default NAME if that is a model, else compat/NAME."),
    ] = None,
    max_concurrent_model_calls: ModelCalls = None,
    model_calls_per_second: ModelRate = None,
    drain_timeout: Drain = None,
    heartbeat_interval: Heartbeat = None,
    health_port: HealthPort = None,
    health_host: HealthHost = LOOPBACK,
    log_format: LogFormat = "text",
    log_level: LogLevel = "info",
) -> None:
    """Serve the calls to dispatch/NAME, with none of the agents' code."""
    from endstop.worker import Worker

    logs.configure(log_format, log_level)
    name = name.removeprefix(f"{DISPATCH}/")
    model = model or _default_model(name)
    options = given(
        # What it can't start yet stays on the queue, for another model worker to take.
        max_concurrent_steps=max_concurrent_model_calls,
        model_calls_per_second=model_calls_per_second,
        drain_timeout=drain_timeout,
        heartbeat_interval=heartbeat_interval,
    )

    def build(client: "Client") -> Worker:
        return Worker.for_model(client, name, model, **options)

    asyncio.run(run_worker(build, f"{DISPATCH}/{name} with {model}", health_host, health_port))


def _default_model(name: str) -> str:
    try:
        check_model(name)
    except ConfigError:
        return f"compat/{name}"
    return name


async def run_worker(build: Callable[["Client"], "Worker"], what: str, host: str, port: int | None) -> None:
    from endstop import telemetry
    from endstop.cli.health import Health

    health = Health()

    async def narrate() -> None:
        while not worker.is_running:
            await asyncio.sleep(0.02)
        health.started(client, worker)
        log.info("Serving %s on the task queue %s at %s.", what, worker.task_queue, address(client))
        log.info("The database is %s.", database_name(client))
        while worker.is_running:
            await asyncio.sleep(0.2)
        log.info("Draining. A second signal stops the worker at once.")

    with nullcontext() if port is None else health.served(host, port) as url:
        if url:
            log.info("The health check is at %s", url)
        telemetry.configure()
        worker = build(client := await connect(quiet=True))
        narration = asyncio.create_task(narrate())
        try:
            await worker.run()
        finally:
            narration.cancel()
    log.info("Stopped.")
