"""From a model's name to the adapter that serves it. No provider SDK is imported until one is needed."""

import asyncio
import re
from importlib import import_module
from typing import TYPE_CHECKING, Any

from endstop.exceptions import ConfigError
from endstop.models.adapter import Adapter, ModelError
from endstop.models.endpoints import PRESETS, Access, Api, Endpoint, is_http_url
from endstop.records.models import DISPATCH

if TYPE_CHECKING:
    from endstop.models.sdk import SdkAdapter


# Names that need no prefix.
FAMILIES = {
    "anthropic": re.compile(r"claude-."),
    "openai": re.compile(r"gpt-.|o\d+($|-)"),
    "gemini": re.compile(r"gemini-."),
}

routes: dict[str, Endpoint | Adapter] = dict(PRESETS)

# A connection belongs to the event loop that opened it.
connected: dict[asyncio.AbstractEventLoop, dict[tuple[Endpoint, Access], "SdkAdapter[Any]"]] = {}


def register_endpoint(
    prefix: str, *, base_url: str, api: Api = "chat", api_key_env: str | None = None, can_search: bool = False
) -> None:
    """Serve the models named `prefix/NAME` from `base_url`, in this whole process.

    Args:
        base_url: As that API's SDK takes it: with `/v1` for "chat" and "responses", without for "messages".
        api_key_env: The variable that holds the key, if the server wants one. It is read at each call.
        can_search: The server has the web search of "messages" or "responses", so its models may have `WebSearch`.

    Raises:
        ConfigError: An argument is malformed, or `prefix` is the reserved "dispatch".
    """
    if api not in ("chat", "responses", "messages"):
        raise ConfigError(f"api must be 'chat', 'responses' or 'messages', not {api!r}.")
    if not isinstance(base_url, str) or not is_http_url(base_url):
        raise ConfigError(f"The base_url of {prefix!r} must be an address such as http://localhost:8000/v1.")
    if api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", api_key_env):
        raise ConfigError("api_key_env must be the name of an environment variable, not the key itself.")
    key_envs = (api_key_env,) if api_key_env else ()
    routes[checked_prefix(prefix)] = Endpoint(
        api, base_url, key_envs=key_envs, needs_key=bool(key_envs), can_search=can_search
    )


def register_adapter(prefix: str, adapter: Adapter) -> None:
    """Serve the models named `prefix/NAME` with `adapter`, in this whole process.

    Raises:
        ConfigError: `adapter` lacks `generate`, or `prefix` is malformed or is "dispatch".
    """
    if isinstance(adapter, type) or not hasattr(adapter, "generate"):
        raise ConfigError(
            f"The adapter for {prefix!r} must be an object with `generate`. "
            "Wrap an SDK client in MessagesAdapter, ResponsesAdapter or ChatAdapter."
        )
    routes[checked_prefix(prefix)] = adapter


def checked_prefix(prefix: str) -> str:
    if prefix == DISPATCH:
        raise ConfigError(f"The prefix {DISPATCH!r} is reserved. Choose another.")
    if not isinstance(prefix, str) or not re.fullmatch(r"[\w.-]+", prefix):
        raise ConfigError(f"A model prefix is letters, digits, '_', '.' and '-', with no slash: not {prefix!r}.")
    return prefix


def split(name: str) -> tuple[str, str]:
    """A name's prefix, which is empty if it has none, and the name that its server knows."""
    prefix, slash, rest = name.partition("/")
    if slash:
        return prefix, rest
    return next((prefix for prefix, family in FAMILIES.items() if family.match(name)), ""), name


def check_model(name: str) -> None:
    """Raise `ConfigError` unless this process knows where to send `name`."""
    if not isinstance(name, str) or not name.isprintable() or not name or name != name.strip():
        fix = " Pass its `.name`." if hasattr(name, "name") else ""
        raise ConfigError(f"A model is a name such as 'claude-sonnet-5-5' or 'ollama/qwen3', not {name!r}.{fix}")
    prefix, wire_name = split(name)
    if prefix != DISPATCH and prefix not in routes:
        prefixes = ", ".join(f"{known}/" for known in (*routes, DISPATCH))
        raise ConfigError(
            f"The model {name!r} has no known prefix. Use claude-*, gpt-*, an o-series name or gemini-*; "
            f"put one of {prefixes} before the name; or call endstop.models.register_endpoint first."
        )
    if not wire_name or wire_name != wire_name.strip():
        raise ConfigError(f"The model {name!r} needs a name right after its prefix, as in '{prefix}/NAME'.")


def resolve(name: str) -> tuple[Adapter, str]:
    """The adapter for `name` on the running event loop, and the name to give it."""
    prefix, wire_name = split(name)
    if (route := routes.get(prefix)) is None:
        fix = "Register its prefix in a module that the worker loads."
        raise ModelError("config", f"This worker has no route to the model {name!r}. {fix}")
    if not isinstance(route, Endpoint):
        return route, wire_name
    access, adapters = route.access(name), adapters_of_this_loop()
    if (key := (route, access)) not in adapters:
        adapters[key] = adapter_class(route.api).connect(access, official=route.official)
    return adapters[key], wire_name


def adapters_of_this_loop() -> dict[tuple[Endpoint, Access], "SdkAdapter[Any]"]:
    for loop in list(connected):
        if loop.is_closed():
            connected.pop(loop, None)
    return connected.setdefault(asyncio.get_running_loop(), {})


def adapter_class(api: Api) -> "type[SdkAdapter[Any]]":
    found: type[SdkAdapter[Any]] = getattr(import_module(f"endstop.models.{api}"), f"{api.title()}Adapter")
    return found


def preload(name: str) -> None:
    """Import the SDK that calls to `name` will need, which takes a second or so. No key is needed."""
    if isinstance(route := routes.get(split(name)[0]), Endpoint):
        adapter_class(route.api)
