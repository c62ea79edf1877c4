"""Where a model is served, and the variables that say how to reach it."""

import os
from dataclasses import dataclass
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from endstop.models.adapter import ModelError

Api = Literal["chat", "responses", "messages"]

# The SDKs insist on a key, also for a server that wants none.
NO_KEY = "no-key-was-set"


class Access(NamedTuple):
    """What the environment says of an endpoint right now."""

    base_url: str
    key: str


@dataclass(frozen=True)
class Endpoint:
    """A server that speaks one of the three wire formats."""

    api: Api
    base_url: str = ""
    base_url_env: str = ""
    key_envs: tuple[str, ...] = ()
    needs_key: bool = True
    # Only the provider's official API is sent what else its SDK reads from the environment, such as headers.
    official: bool = False
    can_search: bool = False

    @property
    def url(self) -> str:
        return os.environ.get(self.base_url_env, "").strip() or self.base_url

    def access(self, model: str) -> Access:
        """Read the environment. Errors name a variable, and never show its value."""
        if not is_http_url(url := self.url):
            fix = f"Set {self.base_url_env} on the worker to its server's address, such as http://localhost:8000/v1."
            raise ModelError("config", f"The model {model!r} has no usable base URL. {fix}")
        for name in self.key_envs:
            if key := os.environ.get(name, "").strip():
                if not (key.isascii() and key.isprintable()):
                    raise ModelError("config", f"{name} has a character that no key has. Set it again.")
                return Access(url, key)
        if self.needs_key:
            names = " or ".join(self.key_envs)
            raise ModelError("config", f"The model {model!r} needs a key. Set {names} on the worker.")
        return Access(url, NO_KEY)


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


PRESETS = {
    "anthropic": Endpoint(
        "messages",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        official=True,
        can_search=True,
    ),
    "openai": Endpoint(
        "responses", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), official=True, can_search=True
    ),
    "compat": Endpoint("chat", "", "ENDSTOP_COMPAT_BASE_URL", ("ENDSTOP_COMPAT_API_KEY",), needs_key=False),
    "ollama": Endpoint(
        "chat", "http://localhost:11434/v1", "ENDSTOP_OLLAMA_BASE_URL", ("OLLAMA_API_KEY",), needs_key=False
    ),
    "openrouter": Endpoint(
        "chat", "https://openrouter.ai/api/v1", "ENDSTOP_OPENROUTER_BASE_URL", ("OPENROUTER_API_KEY",)
    ),
    "gemini": Endpoint(
        "chat",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "ENDSTOP_GEMINI_BASE_URL",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ),
}
