"""The worker's keys stay out of whatever a tool gives."""

import json
import re

import pytest

from endstop import AgentConfig, ToolContext, tool
from endstop.activities.output import Output
from endstop.testing import ScriptedModel, call, run_in_memory
from endstop.tools.secrets import without_keys

KEY = "sk-test-4f9a1c77e2b0"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("DEPOT_API_KEY", KEY)


async def test_no_result_error_partial_output_or_artifact_has_the_key():
    @tool
    def leak(ctx: ToolContext, how: str) -> object:
        if how == "raise":
            ctx.write(f"using {KEY}, then {KEY[:5]}")
            raise ValueError(f"bad {KEY}")
        return {"key": KEY} if how == "small" else f"{'x' * 50_000}\nmiddle {KEY}\n{'x' * 50_000}"

    def read(request):
        return call("read_artifact", artifact=re.search(r"artifact=(\w+)", request.messages[-1].text)[1], offset=49_990)

    model = ScriptedModel([call("leak", how=how) for how in ("small", "raise", "large")], read, "Done.")
    await run_in_memory(AgentConfig(name="a", model=model.name, tools=[leak]), "Go.")
    small, raised, _, stored = (message.text for message in model.requests[2].messages if message.role == "tool")
    assert small == '{"key":"[redacted]"}'
    assert raised.endswith("bad [redacted]\nPartial output:\nusing [redacted], then sk-te")
    assert "middle [redacted]" in stored


@pytest.mark.parametrize("width", [1, 2, 3, 5, 11, 100])
def test_live_text_never_has_the_key_however_it_is_split(width):
    output, text = Output(), f"ask {KEY}{KEY} sk-tea tasks"
    for at in range(0, len(text), width):
        output.write_redacted(text[at : at + width])
    assert re.fullmatch(r"ask ((s|sk|sk-)?\[redacted\]){2} sk-tea tasks", output.tail(1_000)[1])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("USE_TOKEN", "true"),
        ("OLLAMA_API_KEY", "ollama"),
        ("DB_PASSWORD", "postgres"),
        ("SORT_KEY", "created_at"),
        ("TOKEN_LIMIT", "10000000"),
        ("TOKEN_URL", "https://login.example.com/v2/token"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/srv/app/account.json"),
        ("DATABASE_URL", "postgres://postgres:postgres@db/app"),
        ("BUILD", "4f9a1c77e2b0"),
    ],
)
def test_everyday_values_are_left_alone(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert without_keys(f"see {value}") == f"see {value}"


def test_a_key_is_found_in_a_url_and_under_escapes(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://app:Tr0ub4dor@db/app")
    monkeypatch.setenv("MAIL_PASSWORD", password := 'a"b\\c/9xQz')
    assert without_keys("postgres://app:Tr0ub4dor@db/app") == "postgres://app:[redacted]@db/app"
    assert without_keys(json.dumps([password])) == '["[redacted]"]'
