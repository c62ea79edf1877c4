"""Temporal's client in a forked child.

The SDK does its I/O in the threads of a runtime, which a fork doesn't copy, and it refuses to use a runtime that
another process made. So a child gets a runtime of its own, and each client that it inherited connects again. Both
happen at first use, since most children never talk to Temporal.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast
from weakref import WeakSet

from temporalio.api.workflowservice.v1 import GetSystemInfoRequest
from temporalio.client import Client
from temporalio.runtime import Runtime
from temporalio.service import RPCError, ServiceClient

from endstop import forks
from endstop.exceptions import ConfigError, ServerError
from endstop.server.native_core import renew_before_next_runtime

_disconnected: WeakSet[ServiceClient] = WeakSet()


def reconnect_in_child(client: Client) -> None:
    """Let `client`, and every client that shares its connection, go on working in a forked child."""
    if service := _connection(client):
        forks.renew_in_child(service, _disconnect)


async def ensure_connected(client: Client) -> None:
    """Any request connects an inherited client again. But Temporal's worker takes the connection without making one."""
    if (service := _connection(client)) and service in _disconnected:
        try:
            await service.workflow_service.get_system_info(GetSystemInfoRequest(), retry=True)
        except (RuntimeError, RPCError) as error:
            raise ServerError(f"Can't reach the Temporal server at {service.config.target_host}: {error}") from error
        _disconnected.discard(service)


@contextmanager
def explaining_forks() -> Iterator[None]:
    """For a runtime that couldn't be replaced: the caller passed it, or the fork came before this was imported."""
    try:
        yield
    except AssertionError as error:
        if "across forks" not in str(error):
            raise
        raise ConfigError(
            "This process was forked, and Temporal's runtime is its parent's. Import endstop.Client before the fork, "
            'and pass no runtime= that the parent made. Or start processes with the method "spawn".'
        ) from error


def _connection(client: Client) -> ServiceClient | None:
    """The SDK's own service client, which the user may have wrapped in one that we know nothing of."""
    service = getattr(client.service_client, "worker_service_client", None)
    return service if type(service).__module__ == ServiceClient.__module__ else None


def _disconnect(service: ServiceClient) -> None:
    # In place, because handles and the user's own Temporal client hold this very object.
    type(service).__init__(service, replace(service.config, runtime=None))
    _disconnected.add(service)
    renew_before_next_runtime()


def _forget_runtime() -> None:
    """With no default, the SDK makes one when it is next needed."""
    try:
        Runtime.set_default(cast(Runtime, None))
    except RuntimeError:  # The parent had one.
        Runtime.set_default(cast(Runtime, None), error_if_already_set=False)
        renew_before_next_runtime()


forks.in_child(_forget_runtime)
