"""Adapters on a user's own SDK client."""

import socket

import anthropic
import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider

from endstop.exceptions import ConfigError
from endstop.models import ChatAdapter, MessagesAdapter, ResponsesAdapter, register_adapter
from tests.models.harness import ask, failure
from tests.support.provider import http_error, raw, say


@pytest.mark.parametrize(
    ("adapter", "client_class"),
    [
        (MessagesAdapter, anthropic.AsyncAnthropic),
        (ResponsesAdapter, openai.AsyncOpenAI),
        (ChatAdapter, openai.AsyncOpenAI),
    ],
)
async def test_a_clients_own_retries_and_time_out_are_not_used(provider, adapter, client_class):
    secrets = {"api_key": "own-key-123", "default_headers": {"X-Gateway-Token": "own-token-456"}}
    async with client_class(max_retries=5, timeout=1e-9, **secrets) as client:
        register_adapter("own", adapter(client))
        provider.script(http_error(500, "own-key-123 and own-token-456"), say("Fine."))
        assert "[redacted] and [redacted]" in str(await failure("own/m"))
        assert len(provider.requests) == 1
        assert (await ask("own/m")).turn.text == "Fine."


async def test_azure_can_read_the_model_in_the_body(provider):
    seen = []

    async def note(request):
        seen.append(request.url.path)

    http = openai.DefaultAsyncHttpxClient(event_hooks={"request": [note]})
    async with openai.AsyncAzureOpenAI(
        azure_endpoint=provider.url, api_key="k", api_version="1", http_client=http
    ) as client:
        register_adapter("azure", ChatAdapter(client))
        provider.script(say("Fine."))
        assert (await ask("azure/desk")).turn.text == "Fine."
    assert seen == ["/openai/deployments/desk/chat/completions"]


@pytest.mark.parametrize(
    ("client_class", "options", "ending"),
    [
        (
            anthropic.AsyncAnthropicVertex,
            {"region": "r", "project_id": "p", "access_token": "t0"},
            "m:streamRawPredict",
        ),
        (
            anthropic.AsyncAnthropicBedrock,
            {"aws_region": "r", "api_key": "t0"},
            "m/invoke-with-response-stream",
        ),
    ],
)
async def test_a_cloud_client_addresses_the_request_its_own_way(provider, client_class, options, ending):
    seen = []

    async def note(request):
        seen.append(request.url.path)

    http = anthropic.DefaultAsyncHttpxClient(event_hooks={"request": [note]})
    async with client_class(base_url=provider.url, http_client=http, **options) as client:
        register_adapter("cloud", MessagesAdapter(client))
        assert (await failure("cloud/m")).status == 404  # The loopback provider has no such path.
    assert seen[0].endswith(ending)


async def test_the_context_picks_a_tenants_client_and_is_never_sent(provider):
    async with openai.AsyncOpenAI(api_key="key-of-a") as client:

        async def for_tenant(context):
            return {"tenant-a": client}[context["tenant"]]

        register_adapter("tenant", ResponsesAdapter(for_tenant))
        provider.script(say("Fine."))
        await ask("tenant/m", context={"tenant": "tenant-a"})
        error = await failure("tenant/m", context={"tenant": "tenant-b"})
    [request] = provider.requests
    assert request.headers["authorization"] == "Bearer key-of-a"
    assert "tenant-a" not in str(request.body)
    assert error.kind == "config"


async def test_the_sdks_own_span_is_off(provider):
    async with anthropic.AsyncAnthropic(open_telemetry={"tracer_provider": TracerProvider()}) as client:
        assert MessagesAdapter(client).client._tracer is None
        assert client._tracer is not None


async def test_the_wrong_kind_of_client_is_refused(provider):
    for client in (openai.OpenAI(), anthropic.AsyncAnthropic(), "a key"):
        with pytest.raises(ConfigError, match="async client of the openai package"):
            ChatAdapter(client)
    with pytest.raises(ConfigError, match="Wrap an SDK client"):
        register_adapter("own", openai.AsyncOpenAI())


async def test_a_server_that_is_down_is_a_transient_failure(provider, monkeypatch):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ENDSTOP_COMPAT_BASE_URL", f"http://127.0.0.1:{unserved.getsockname()[1]}/v1")
        error = await failure("compat/local")
    assert error.kind == "transient"
    assert "Connection error" in str(error)


async def test_a_connection_to_llama_cpp_is_not_used_again(provider):
    body = 'data: {"choices": [{"finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
    provider.respond = lambda _: raw(body, server="llama.cpp")
    await ask("compat/local"), await ask("compat/local")
    assert len({request.port for request in provider.requests}) == 2
