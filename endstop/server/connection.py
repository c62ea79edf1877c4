"""Choosing a server, and connecting with errors that say what to change."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict, Unpack
from weakref import WeakKeyDictionary

from temporalio import service
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, Interceptor, Plugin
from temporalio.common import HeaderCodecBehavior, QueryRejectCondition
from temporalio.converter import DataConverter
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime
from temporalio.service import GrpcCompression, RPCError, RPCStatusCode

from endstop.exceptions import ConfigError, ServerError
from endstop.server.converter import configured_converter
from endstop.server.default import ensure_local, running_local
from endstop.server.forked import explaining_forks, reconnect_in_child
from endstop.server.local import NAMESPACE

CONNECT_TIMEOUT = 5.0

_local_folders: WeakKeyDictionary[service.ServiceClient, Path] = WeakKeyDictionary()


class ConnectOptions(TypedDict, total=False):
    """The options of Temporal's own `Client.connect`. None is the same as no value."""

    namespace: str | None
    api_key: str | None
    data_converter: DataConverter | None
    plugins: Sequence[Plugin] | None
    interceptors: Sequence[Interceptor] | None
    default_workflow_query_reject_condition: QueryRejectCondition | None
    tls: bool | service.TLSConfig | None
    retry_config: service.RetryConfig | None
    keep_alive_config: service.KeepAliveConfig | None
    connect_timeout: timedelta | None
    rpc_metadata: Mapping[str, str | bytes] | None
    identity: str | None
    lazy: bool | None
    runtime: Runtime | None
    http_connect_proxy_config: service.HttpConnectProxyConfig | None
    dns_load_balancing_config: service.DnsLoadBalancingConfig | None
    grpc_compression: GrpcCompression | None
    payload_limits: service.PayloadLimitsConfig | None
    header_codec_behavior: HeaderCodecBehavior | None


def is_configured() -> bool:
    """Whether `TEMPORAL_ADDRESS` or a Temporal profile names a server."""
    return "target_host" in _profile()


async def connect(
    *, target_host: str | None = None, start_local: bool = True, **connect_options: Unpack[ConnectOptions]
) -> Client:
    """Return Temporal's own client of the configured server, or of the local one if none is configured.

    `connect_options` are those of Temporal's `Client.connect`, and win over variables and profiles.
    With no `data_converter`, the codec is the one that `ENDSTOP_CODEC` names, if any.
    With `start_local=False` the local server is used only if it is running already.

    Raises:
        ConfigError: The settings are unusable, or they give an API key, TLS or a namespace with no address.
        ServerError: The server can't be started or reached, or it lacks the namespace.
    """
    named: dict[str, Any] = {"target_host": target_host, **connect_options}
    given = {name: value for name, value in named.items() if value is not None}
    if "data_converter" not in given and (converter := await configured_converter()):
        given["data_converter"] = converter
    profile = _profile()
    if "target_host" in given:
        if profile.get("target_host") not in (None, given["target_host"]):
            profile = {}  # Its namespace and credentials belong to another server.
        return await _open(profile | given, "given in code")
    if "target_host" in profile:
        return await _open(profile | given, f"set by {_source()}")
    options = profile | given
    _check_meant_for_local(options)
    with explaining_forks():
        server = await ensure_local() if start_local else running_local()
    if server is None:
        raise ServerError(
            "No Temporal server is configured, and the local one isn't running. "
            "Start it with `endstop dev`, or set TEMPORAL_ADDRESS."
        )
    local = {"target_host": server.address, "grpc_compression": GrpcCompression.NONE}
    client = await _open(local | options, f"the local server, whose log is {server.log}")
    _local_folders[client.service_client] = server.folder
    return client


def local_folder(client: Client) -> Path | None:
    """The local server's folder, if this client has that server because no other was configured."""
    return _local_folders.get(client.service_client)


def _profile() -> dict[str, Any]:
    # Compose files and CI systems pass a variable that isn't set as an empty one.
    variables = {name: value for name, value in os.environ.items() if value}
    try:
        return dict(ClientConfig.load_client_connect_config(override_env_vars=variables))
    except (RuntimeError, OSError, ValueError) as error:
        # A TOML error goes on to quote the line, which may hold a key.
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"The TEMPORAL_* variables or the Temporal profile are unusable: {cause}") from None


def _source() -> str:
    if os.environ.get("TEMPORAL_ADDRESS"):
        return "TEMPORAL_ADDRESS"
    file = os.environ.get("TEMPORAL_CONFIG_FILE") or "temporal.toml"
    return f"the profile {os.environ.get('TEMPORAL_PROFILE') or 'default'!r} in {file}"


def _check_meant_for_local(options: dict[str, Any]) -> None:
    """Half a configuration means that a real server was intended."""
    signs = {
        "An API key": options.get("api_key"),
        "TLS": options.get("tls"),
        f"The namespace {options.get('namespace')!r}": options.get("namespace", NAMESPACE) != NAMESPACE,
    }
    for what, is_set in signs.items():
        if is_set:
            raise ConfigError(
                f"{what} is configured for Temporal, but no address is. "
                "Set TEMPORAL_ADDRESS, or drop that setting to use the local server."
            )


async def _open(options: dict[str, Any], source: str) -> Client:
    server = f"the Temporal server at {options['target_host']} ({source})"
    namespace = options.get("namespace", NAMESPACE)
    patience = options["connect_timeout"].total_seconds() if "connect_timeout" in options else CONNECT_TIMEOUT
    try:
        async with asyncio.timeout(patience):
            with explaining_forks():
                client = await Client.connect(**options)
            if not options.get("lazy"):
                request = DescribeNamespaceRequest(namespace=client.namespace)
                try:
                    await client.workflow_service.describe_namespace(request)
                except RPCError as error:
                    if error.status != RPCStatusCode.RESOURCE_EXHAUSTED:  # Throttling is no fault of the settings.
                        raise
    except TimeoutError:
        raise ServerError(f"No answer from {server} within {patience:g} seconds.") from None
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise ServerError(
                f"There is no namespace {namespace!r} on {server}. Create it, or set TEMPORAL_NAMESPACE."
            ) from error
        raise ServerError(f"Can't use namespace {namespace!r} on {server}: {error.message}") from error
    except (RuntimeError, ValueError) as error:
        raise ServerError(f"Can't reach {server}: {_cause(error)}") from error
    reconnect_in_child(client)
    return client


def _cause(error: Exception) -> str:
    """The innermost message of the nested Rust error that the SDK prints."""
    messages = re.findall(r'(?:message|error): "([^"]+)"', str(error))
    return str(messages[-1] if messages else error)
