import asyncio
import subprocess
import sys

import pytest

from endstop.exceptions import ConfigError
from endstop.models import Reply, Turn, register_adapter, register_endpoint
from endstop.models.routing import check_model, resolve
from tests.models.harness import ask, close_clients, failure
from tests.support.provider import KEY, say


@pytest.mark.parametrize(
    ("name", "api", "wire_name"),
    [
        ("claude-opus-5-6", "messages", "claude-opus-5-6"),
        ("anthropic/other", "messages", "other"),
        ("gpt-6-luna", "responses", "gpt-6-luna"),
        ("o3", "responses", "o3"),
        ("o4-mini", "responses", "o4-mini"),
        ("openai/ft:gpt-4.1:acme", "responses", "ft:gpt-4.1:acme"),
        ("compat/Qwen/Qwen3-8B", "chat", "Qwen/Qwen3-8B"),
        ("ollama/qwen3:8b", "chat", "qwen3:8b"),
        ("openrouter/openai/gpt-5", "chat", "openai/gpt-5"),
        ("gemini-3-pro", "chat", "gemini-3-pro"),
    ],
)
async def test_a_name_leads_to_its_api(provider, name, api, wire_name):
    check_model(name)
    provider.script(say("Fine."))
    await ask(name)
    [request] = provider.requests
    assert (request.api, request.model) == (api, wire_name)
    assert KEY in request.headers["authorization"]


@pytest.mark.parametrize(
    "name", ["", None, "llama3", "opus", "acme/x", "/x", "ollama/", "dispatch/", " o3", "compat/a\nb"]
)
def test_a_bad_name_is_refused(name):
    check_model("dispatch/anything at all")
    with pytest.raises(ConfigError, match="model"):
        check_model(name)


@pytest.mark.parametrize(
    ("name", "variable", "value"),
    [
        ("claude-opus-5-6", "ANTHROPIC_API_KEY", ""),
        ("gpt-6-luna", "OPENAI_API_KEY", " "),
        ("gpt-6-luna", "OPENAI_API_KEY", "secret\nsecret"),
        ("compat/local", "ENDSTOP_COMPAT_BASE_URL", ""),
        ("compat/local", "ENDSTOP_COMPAT_BASE_URL", "secret:8000"),
    ],
)
async def test_a_missing_setting_is_named_and_nothing_is_sent(provider, monkeypatch, name, variable, value):
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    monkeypatch.setenv(variable, value)
    error = await failure(name)
    assert (error.kind, provider.requests) == ("config", [])
    assert variable in str(error)
    assert "secret" not in str(error)


async def test_a_token_may_stand_for_anthropics_key(provider, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "a-token")
    provider.script(say("Fine."))
    await ask("claude-opus-5-6")
    assert provider.requests[0].headers["authorization"] == "Bearer a-token"


async def test_an_adapter_is_reused_until_its_variables_or_loop_change(provider, monkeypatch):
    async def elsewhere():
        adapter = resolve("o3")[0]
        await close_clients()
        return adapter

    first = resolve("o3")[0]
    assert resolve("gpt-6-luna")[0] is first
    assert (other := await asyncio.to_thread(asyncio.run, elsewhere())) is not first
    assert (other.client.is_closed(), first.client.is_closed()) == (True, False)
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    assert resolve("o3")[0] is not first


@pytest.mark.parametrize("key_env", [None, "ACME_KEY"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_registered_endpoint_gets_no_credentials_but_its_own(provider, monkeypatch, api, key_env):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"X-Gateway: {KEY}\nauthorization: Bearer {KEY}\nx-api-key: {KEY}")
    monkeypatch.setenv("ACME_KEY", "acme-secret")
    url = provider.url if api == "messages" else f"{provider.url}/v1"
    register_endpoint("acme", base_url=url, api=api, api_key_env=key_env)
    check_model("acme/large")
    provider.script(say("Fine."))
    await ask("acme/large")
    [request] = provider.requests
    assert (request.api, request.model) == (api, "large")
    assert KEY not in str(request.headers)
    assert ("acme-secret" in str(request.headers)) == bool(key_env)


async def test_a_registered_adapter_may_take_over_a_family():
    class Echo:
        signs_prefix = False

        async def generate(self, request, stream):
            return Reply(turn=Turn(text=request.model))

    register_adapter("anthropic", Echo())
    assert (await ask("claude-opus-5-6")).turn.text == "claude-opus-5-6"


@pytest.mark.parametrize(
    "changes",
    [
        {"prefix": "dispatch"},
        {"prefix": "a/"},
        {"base_url": "localhost"},
        {"api": "soap"},
        {"api_key_env": "sk-1"},
    ],
)
def test_a_bad_registration_is_refused(changes):
    with pytest.raises(ConfigError):
        register_endpoint(**{"prefix": "acme", "base_url": "http://127.0.0.1/v1"} | changes)


@pytest.mark.slow
def test_nothing_heavy_is_imported_until_it_is_needed():
    code = """
import sys
from endstop.models import prices, routing
def loaded(): print(sorted({"anthropic", "openai", "genai_prices"} & sys.modules.keys()))
routing.check_model("claude-opus-5-6"); loaded()
routing.preload("ollama/qwen3"); loaded()
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["[]", "['openai']"]
