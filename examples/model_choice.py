"""Which model the examples use: a real one if one is configured, else a script."""

import os
import sys
from collections.abc import Awaitable, Callable

from endstop import Call
from endstop.models import ModelRequest
from endstop.testing import ScriptedModel

DEFAULTS = {
    "ANTHROPIC_API_KEY": "claude-sonnet-5-5",
    "ANTHROPIC_AUTH_TOKEN": "claude-sonnet-5-5",
    "OPENAI_API_KEY": "gpt-6-luna",
    "GEMINI_API_KEY": "gemini-flash-latest",
    "GOOGLE_API_KEY": "gemini-flash-latest",
    "OPENROUTER_API_KEY": "openrouter/openrouter/auto",
}

Script = Callable[[ModelRequest], Awaitable[list[str | Call]]]


def choose_model(name: str, script: Script) -> str:
    """`ENDSTOP_MODEL`, or the default for the first key that is set, or `script` under a fixed name."""
    defaults = (model for key, model in DEFAULTS.items() if os.environ.get(key))
    if model := os.environ.get("ENDSTOP_MODEL") or next(defaults, None):
        return model
    print(f"Note: {name} runs on a script. For an LLM, set ENDSTOP_MODEL or an API key.", file=sys.stderr)
    return ScriptedModel(script, name=name).name
