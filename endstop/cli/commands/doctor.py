"""`endstop doctor`: what is set up, what isn't, and what is broken."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from endstop.agent.registry import Registry
from endstop.artifacts import FolderStore, open_store
from endstop.cli import options
from endstop.cli.connection import address, connect
from endstop.cli.display.lines import Line, plural, print_lines
from endstop.cli.display.output import print_json, stdout, stdout_reserved, text
from endstop.cli.loading import load_agents
from endstop.cli.status import Status
from endstop.exceptions import ConfigError, EndstopError
from endstop.models import routing
from endstop.models.adapter import ModelError
from endstop.models.endpoints import Endpoint
from endstop.records.data import Data

if TYPE_CHECKING:
    from endstop.client import Client

MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "broken": ("✗", "red")}
# Always the same key, so that checks leave one small artifact at most.
PROBE = "0" * 32
MOST_NAMED = 5
FEWEST_SHARDS = 64


class Check(Data):
    name: str
    status: Literal["ok", "warning", "broken"]
    message: str


def doctor(
    sources: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE_OR_MODULE", help="Also check the keys that these agents need."),
    ] = None,
    task_queue: options.TaskQueue = None,
    as_json: options.Json = False,
) -> Status:
    """Check the server, database, workers, codec, search attributes, keys, artifacts and stream. No model is called."""
    with stdout_reserved():
        models = Registry(load_agents(sources or ())).models | {os.environ.get("ENDSTOP_MODEL", "")} - {""}

    async def examine() -> list[Check]:
        codec = await _codec()
        is_usable = all(check.status == "ok" for check in codec)
        on_server = codec + ([check async for check in _server(task_queue)] if is_usable else [])
        return [*on_server, _keys(needed=not models), *_models(sorted(models)), await _artifacts(), *await _stream()]

    checks = asyncio.run(examine())
    if as_json:
        print_json({"checks": checks})
    else:
        print_lines(stdout(), map(_line, checks))
    broken = {check.name for check in checks if check.status == "broken"}
    return Status.NO_SERVER if "server" in broken else Status.FAILED if broken else Status.OK


def _line(check: Check) -> Line:
    mark, style = MARKS[check.status]
    return Line(text(f"{mark} ", style) + text(f"{check.name:19}", "bold"), text(check.message))


async def _server(task_queue: str | None) -> AsyncIterator[Check]:
    from endstop import server
    from endstop.cli.commands import database_checks
    from endstop.client import reader_of
    from endstop.database import urls
    from endstop.runs.finding import listing
    from endstop.server.local import LABELS_ATTRIBUTE

    try:
        urls.configured(None)
    except ConfigError as error:  # No client can be made until it is mended.
        yield Check(name="database", status="broken", message=str(error))
        return
    try:
        local = None if server.is_configured() else server.running_local()
        if not local and not server.is_configured():
            message = "None is configured. The local one isn't running, and starts when a command needs it."
            yield Check(name="server", status="warning", message=message)
            return
        client = await connect(task_queue)
        searchable, has_labels = await listing.registered(client.temporal)
    except EndstopError as error:
        yield Check(name="server", status="broken", message=str(error))
        return
    where = f"The local one, with {f'its UI at {local.ui_url}' if local.ui_url else 'no UI'}." if local else ""
    message = f"{address(client)}, namespace {client.temporal.namespace}. {where}".strip()
    yield Check(name="server", status="ok", message=message)
    for check in await _shards(client):
        yield check
    async for name, status, message in database_checks.findings(client.temporal, reader_of(client).database):
        yield Check(name=name, status=status, message=message)
    yield await _workers(client)
    async for check in _plain_text(client):
        yield check
    names = ", ".join(server.SEARCH_ATTRIBUTES)
    missing = [] if searchable else [f"Register these as Keyword, or listing reads every run: {names}."]
    if not has_labels:
        missing.append(f"Register {LABELS_ATTRIBUTE} as KeywordList, or a search by label reads every run.")
    message = " ".join(missing) or f"Registered: {names}, {LABELS_ATTRIBUTE}."
    yield Check(name="search_attributes", status="warning" if missing else "ok", message=message)


async def _codec() -> list[Check]:
    from endstop.server.converter import configured_converter

    if not (reference := os.environ.get("ENDSTOP_CODEC")):
        return []
    try:
        with stdout_reserved():
            await configured_converter()
    except ConfigError as error:
        return [Check(name="codec", status="broken", message=str(error))]
    return [Check(name="codec", status="ok", message=f"{reference} can be loaded.")]


async def _shards(client: "Client") -> list[Check]:
    """Say nothing of a development server, or of one that doesn't tell, as a hosted one may not."""
    from temporalio.api.workflowservice.v1 import GetClusterInfoRequest
    from temporalio.service import RPCError

    try:
        cluster = await client.temporal.workflow_service.get_cluster_info(GetClusterInfoRequest())
    except RPCError:
        return []
    if cluster.persistence_store == "sqlite" or not (count := cluster.history_shard_count):
        return []
    message = f"The server has {plural(count, 'history shard')}."
    if count >= FEWEST_SHARDS:
        return [Check(name="shards", status="ok", message=message)]
    message += (
        " The runs of a shard wait for each other's writes, and the number is fixed for good at a database's first "
        "start. Before you depend on this one, make a new database with NUM_HISTORY_SHARDS=128 or more."
    )
    return [Check(name="shards", status="warning", message=message)]


async def _workers(client: "Client") -> Check:
    from temporalio.service import RPCError

    from endstop.cli.pollers import recent_pollers

    queue = f"the task queue {client.task_queue!r}"
    try:
        pollers = await recent_pollers(client, client.task_queue)
    except RPCError as error:
        return Check(name="workers", status="warning", message=f"Can't look at {queue}: {error.message}")
    if not pollers:
        message = f"None polls {queue}. `endstop start` needs one, and `endstop run` doesn't."
        return Check(name="workers", status="warning", message=message)
    seen = ", ".join(f"{name} ({max(0, age.total_seconds()):.0f} s ago)" for name, age in pollers.items())
    return Check(name="workers", status="ok", message=f"{plural(len(pollers), 'worker')} polled {queue}: {seen}.")


async def _plain_text(client: "Client") -> AsyncIterator[Check]:
    """Whether this client, or any other, lacks the codec that the workers have."""
    from temporalio.service import RPCError

    from endstop.runs.finding.plain_starts import plain_starts
    from endstop.runs.starting import plain_text

    try:
        if plain_text.lacks_codec(client.temporal, await plain_text.pollers(client.temporal, client.task_queue)):
            yield Check(name="codec", status="broken", message=plain_text.refusal(client.task_queue))
        found = await plain_starts(client.temporal, client.task_queue)
    except RPCError as error:
        yield Check(name="plain_text", status="warning", message=f"Can't look for it: {error.message}")
        return
    if found:
        runs = ", ".join(f"{id} (from {starter or 'a workflow'})" for id, starter in islice(found.items(), MOST_NAMED))
        message = (
            f"The workers have a codec, but the input of {plural(len(found), 'recent run')} is stored as plain text: "
            f"{runs}. Give those clients ENDSTOP_CODEC, make their schedules again, and delete the runs."
        )
        yield Check(name="plain_text", status="warning", message=message)


def _keys(*, needed: bool) -> Check:
    """A key is `needed` unless the models are known, each of which has a check of its own."""
    endpoints = [route for route in routing.routes.values() if isinstance(route, Endpoint)]
    names = dict.fromkeys(name for endpoint in endpoints for name in endpoint.key_envs)
    if present := [name for name in names if os.environ.get(name, "").strip()]:
        return Check(name="keys", status="ok", message=f"Set here: {', '.join(present)}.")
    if not needed:
        return Check(name="keys", status="ok", message="None is set here.")
    message = "None is set here. A worker needs one, such as ANTHROPIC_API_KEY, unless its model is local."
    return Check(name="keys", status="warning", message=message)


def _models(models: Iterable[str]) -> Iterator[Check]:
    for model in models:
        try:
            routing.check_model(model)
            if isinstance(route := routing.routes.get(routing.split(model)[0]), Endpoint):
                route.access(model)
        except (ConfigError, ModelError) as error:
            yield Check(name="model", status="broken", message=str(error))
        else:
            yield Check(name="model", status="ok", message=f"{model} lacks no setting here.")


async def _stream() -> list[Check]:
    from endstop.live import valkey

    try:
        if not (url := valkey.configured_url()):
            return []
        await valkey.check(url)
    except ConfigError as error:
        return [Check(name="stream", status="broken", message=str(error))]
    except Exception as error:  # The extra's errors can't be imported without it.
        cause = str(error) or "It doesn't answer."
        return [Check(name="stream", status="broken", message=f"{valkey.VARIABLE} is unusable. {cause}")]
    return [Check(name="stream", status="ok", message=f"{valkey.VARIABLE} can carry live text.")]


async def _artifacts() -> Check:
    from endstop.activities.usercode.running import describe

    try:
        store = open_store()
        await store.put(PROBE, b"Written by endstop doctor.")
        if await store.get(PROBE) is None:
            raise OSError("what was written can't be read back")
    except Exception as error:  # A bucket's errors have no common class.
        cause = describe(error).partition("\n")[0]
        return Check(name="artifacts", status="broken", message=f"The store is unusable. {cause}")
    place = store.folder if isinstance(store, FolderStore) else os.environ["ENDSTOP_ARTIFACTS"]
    return Check(name="artifacts", status="ok", message=f"{place} can be written and read.")
