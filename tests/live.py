"""Real, paid calls, by `make test-live`. Nothing else collects this file.

Each provider whose key is set is tried. ENDSTOP_LIVE_MODELS, a list with commas, names other models.
"""

import os

import pytest
from pydantic import BaseModel

from endstop import AgentConfig, Budget, tool

ENV = dict(os.environ)
KEYS = {"claude-sonnet-5-5": "ANTHROPIC_API_KEY", "gpt-6-luna": "OPENAI_API_KEY"}
MODELS = [name for name in ENV.get("ENDSTOP_LIVE_MODELS", "").split(",") if name] or [
    pytest.param(name, marks=pytest.mark.skipif(not ENV.get(key), reason=f"{key} isn't set"))
    for name, key in KEYS.items()
]


class Word(BaseModel):
    word: str


@tool
def open_box(number: int) -> str:
    """Open a box, and read what is in it."""
    found = f"Open box {number + 1}." if number < 4 else "The word is 'quince'."
    return found + " Packing paper." * 400


@pytest.fixture(params=MODELS)
def agent(request, client, monkeypatch):
    for name, value in ENV.items():
        if name.endswith(("_API_KEY", "_AUTH_TOKEN", "_BASE_URL")) and not name.startswith("TEMPORAL_"):
            monkeypatch.setenv(name, value)
    budget = Budget(max_llm_calls=9, max_cost_usd=0.5, on_max="wrap_up")
    return AgentConfig(name="live", model=request.param, tools=[open_box], output_schema=Word, budget=budget)


@pytest.mark.parametrize("options", [{}, {"protocol": "json"}, {"context_window": 5_000}], ids=str)
async def test_a_run_with_tools_succeeds_and_can_be_followed_up(agent, options, run, client):
    agent = agent.with_(**options)
    first = await run(agent, "Open box 1, and follow its notes to find the word.")
    result = await first.result()
    assert result.unwrap().word.lower() == "quince"
    assert result.usage.total_tokens > 0
    second = await client.start(agent, "Now give the same word in capitals.", after=first.id)
    assert (await second.result()).unwrap().word == "QUINCE"
