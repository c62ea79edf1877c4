"""Which models can search the web, and which tools a request lets its provider run."""

import re
from typing import Any

from endstop.models.adapter import ModelRequest
from endstop.models.endpoints import Endpoint
from endstop.models.routing import routes, split
from endstop.records.findings import WEB_SEARCH
from endstop.records.models import ModelSettings

WITHOUT_SEARCH = re.compile(r"gpt-3|gpt-4($|-)|gpt-4\.1-nano|gpt-oss|o1($|-)|o3-mini")
# The types of tool in `extra` that the caller, and not the provider, would have to run.
CALLERS_OWN = (None, "function", "custom")
# The provider's tools that change nothing outside its own sandbox. A type may go on with a date.
WITHOUT_EFFECTS = ("web_search", "web_fetch", "file_search", "tool_search", "code_", "image_generation")
# How often a tool that names no limit is taken to run in one call. Anthropic pauses after so many rounds.
USUAL_USES = 10


def why_no_search(model: str) -> str | None:
    """Why `model` can't search, if so. Of a dispatched model, only its own worker can tell."""
    prefix, name = split(model)
    if (route := routes.get(prefix)) is None:
        return None
    if isinstance(route, Endpoint):
        if route.api == "chat":
            return "it is served by Chat Completions, and only the Messages and Responses APIs have the tool"
        if not route.can_search:
            return f"its server isn't known to have the tool. If it has, register {prefix!r} with can_search=True"
    elif not getattr(route, "can_search", False):
        return "its adapter doesn't have can_search = True"
    elif is_bedrock(getattr(route, "client", None)):
        return "Bedrock has no such tool"
    return "OpenAI doesn't offer the tool for that model" if WITHOUT_SEARCH.match(name) else None


def is_bedrock(client: Any) -> bool:
    return any("Bedrock" in base.__name__ for base in type(client).__mro__)


def extra_tools(request: ModelRequest) -> list[dict[str, Any]]:
    """Those in `extra` that the provider runs."""
    given = request.settings.extra.get("tools")
    tools = given if isinstance(given, list | tuple) else ()
    return [tool for tool in tools if isinstance(tool, dict) and tool.get("type") not in CALLERS_OWN]


def has_provider_tools(request: ModelRequest) -> bool:
    return bool(request.web_search or extra_tools(request) or request.settings.extra.get("mcp_servers"))


def without_remote_effects(settings: ModelSettings) -> ModelSettings:
    """A rehearsal can't stand in for a tool that the provider runs, so it goes without any that may have effects."""

    def may_stay(tool: Any) -> bool:
        kind = tool.get("type") if isinstance(tool, dict) else None
        return kind in CALLERS_OWN or str(kind).startswith(WITHOUT_EFFECTS)

    extra = {name: value for name, value in settings.extra.items() if name != "mcp_servers"}
    if isinstance(tools := extra.get("tools"), list | tuple) and not all(map(may_stay, tools)):
        extra["tools"] = [tool for tool in tools if may_stay(tool)]
        if not extra["tools"]:
            del extra["tools"]
    by_model = {model: without_remote_effects(own) for model, own in settings.by_model.items()}
    return settings.model_copy(update={"extra": extra, "by_model": by_model})


def most_uses(request: ModelRequest) -> tuple[int, int]:
    """How often this request may have its provider run a tool, and how many of those may be searches."""
    extra = request.settings.extra
    limits = [(WEB_SEARCH, request.web_search.max_uses)] if request.web_search else []
    for tool in extra_tools(request):
        limit = tool.get("max_uses") or extra.get("max_tool_calls")
        limits.append((str(tool["type"]), limit if isinstance(limit, int) else USUAL_USES))
    return sum(most for _, most in limits), sum(most for kind, most in limits if kind.startswith(WEB_SEARCH))
