"""What a backend can read on a span."""

import json
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import TracerProvider

from endstop.records.messages import Turn
from endstop.telemetry import spans
from endstop.telemetry.content import fit


@pytest.mark.parametrize("texts", [['é"\n' * 50_000], ["word " * 200] * 100, ["hi"] * 5_000])
def test_a_long_conversation_stays_json_and_keeps_its_end(monkeypatch, texts):
    monkeypatch.setenv(spans.CAPTURE, "true")
    with TracerProvider().get_tracer("test").start_as_current_span("chat") as span:
        spans.sending("Be brief.", [Turn(text=text) for text in (*texts, "The end.")])
    content = span.attributes["gen_ai.input.messages"]
    assert 10_000 < len(content.encode()) <= 32_000
    assert json.loads(content)[-1]["parts"] == [{"type": "text", "content": "The end."}]
    assert span.attributes["endstop.content_cut"]


def test_arguments_and_results_stay_what_they_were():
    assert fit('{"a":  1}', 1_000) == ('{"a":  1}', False)
    assert json.loads(fit(json.dumps({"body": "x" * 5_000, "to": "Ann"}), 1_000)[0])["to"] == "Ann"
    assert "left out" in json.loads(fit(json.dumps(dict.fromkeys(range(5_000))), 1_000)[0])
    assert fit("plain " * 5_000, 1_000)[0].startswith("plain plain")


@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ("gemini-flash-latest", "gcp.gemini"),
        ("gemini/gemma-3", "gcp.gemini"),
        ("claude-sonnet-5-5", "anthropic"),
        ("gpt-6-luna", "openai"),
        ("bedrock/claude-sonnet-5-5", "aws.bedrock"),
        ("ollama/qwen3", "ollama"),
    ],
)
def test_a_provider_has_its_conventional_name(model, provider):
    step = SimpleNamespace(model=model, run=SimpleNamespace(agent="a", id="r"))
    assert spans._about_model(step)["gen_ai.provider.name"] == provider
