import asyncio
import socket
from datetime import timedelta

import pytest
from temporalio.contrib.pydantic import pydantic_data_converter

from endstop.exceptions import ConfigError, ServerError
from endstop.server import LocalServer, connect, is_configured, running_local
from endstop.server.ports import free_port


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    server = LocalServer(tmp_path_factory.mktemp("cluster"), ui_port=0)
    asyncio.run(server.start())
    yield server.address
    asyncio.run(server.kill())


def address_of(client):
    return client.service_client.config.target_host


@pytest.mark.slow
async def test_with_nothing_configured_the_local_server_is_started_unless_forbidden(monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", "")
    monkeypatch.setenv("TEMPORAL_API_KEY", "")
    assert not is_configured()
    with pytest.raises(ServerError, match="the local one isn't running"):
        await connect(start_local=False)
    client = await connect(data_converter=pydantic_data_converter, namespace=None)
    assert client.data_converter is pydantic_data_converter
    assert address_of(client) == address_of(await connect(start_local=False)) == running_local().address


@pytest.mark.slow
async def test_a_variable_names_the_server(cluster, monkeypatch, home):
    monkeypatch.setenv("TEMPORAL_ADDRESS", cluster)
    assert is_configured()
    assert address_of(await connect()) == cluster
    assert not home.exists()


@pytest.mark.slow
async def test_a_profile_names_the_server(cluster, tmp_path, monkeypatch):
    (tmp_path / "temporal.toml").write_text(f'[profile.staging]\naddress = "{cluster}"')
    monkeypatch.setenv("TEMPORAL_PROFILE", "staging")
    assert address_of(await connect()) == cluster
    with pytest.raises(ServerError, match=rf"no namespace 'shop' on .*{cluster} .*profile 'staging'"):
        await connect(namespace="shop")


@pytest.mark.slow
async def test_an_address_in_code_gets_no_other_servers_credentials(cluster, monkeypatch):
    monkeypatch.setenv("TEMPORAL_ADDRESS", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("TEMPORAL_API_KEY", "for another server")
    client = await connect(target_host=cluster)
    assert (address_of(client), client.api_key) == (cluster, None)


async def test_an_unreachable_server_is_an_error_and_never_a_local_one(monkeypatch, home):
    monkeypatch.setenv("TEMPORAL_ADDRESS", address := f"127.0.0.1:{free_port()}")
    with pytest.raises(ServerError, match=rf"{address} \(set by TEMPORAL_ADDRESS\): Connection refused"):
        await connect()
    assert not home.exists()


async def test_a_silent_server_is_given_up(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ServerError, match=rf"{address} \(given in code\)"):
            await connect(target_host=address, connect_timeout=timedelta(seconds=0.2))


@pytest.mark.parametrize("setting", ["TEMPORAL_API_KEY=key", "TEMPORAL_NAMESPACE=shop", "TEMPORAL_TLS=true"])
async def test_half_a_configuration_is_refused(monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    with pytest.raises(ConfigError, match="but no address is"):
        await connect()


async def test_a_missing_or_broken_profile_is_refused_without_quoting_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TEMPORAL_PROFILE", "absent")
    with pytest.raises(ConfigError, match="absent"):
        await connect()
    (tmp_path / "temporal.toml").write_text('[profile.absent]\napi_key = "hush-hush')
    with pytest.raises(ConfigError, match="line 2") as caught:
        await connect()
    assert "hush-hush" not in str(caught.value)
