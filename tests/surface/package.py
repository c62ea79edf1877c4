"""Finding things in the package. What is private is found by its shape, since its module and name may change."""

import importlib
import pkgutil
import re
from functools import cache

import endstop

PUBLIC_MODULES = ["", ".api", ".batch", ".evals", ".events", ".memory", ".models", ".server", ".testing", ".tools"]

# Reachable from a public name, but meant for Endstop's own use. These are in no doc, and may change.
INTERNAL = re.compile(
    r"""
      endstop\.(Sync)?RunHandle\(
    | endstop\.(Conversation|TurnHandle)\((launcher|options)\)
    | endstop\.testing\.InMemory\w+\(
    | endstop\.AgentConfig\.derived
    | endstop\.Citation\.moved
    | endstop\.EndstopPlugin\.
    | endstop\.events\.Decided\.given
    | endstop\.[\w.]+\.file_tokens
    | endstop\.models\.\w+Adapter\.(?!generate|signs_prefix)
    | endstop\.server\.(SEARCH_ATTRIBUTES|ensure_local|find_binary|is_configured|running_local)
    | endstop\.server\.LocalServer\.(attach|preferred_)
    | endstop\.tools\.(MCPServer\.|Tool[.(])
    | input\.(variant|parent|billed_as|fixed_labels|inherits_tools|recalled|retries_failed|second_try|untrusted)
    | input\.(changes\.handed_to|rehearses\.after|undo\.tells_conversation|undo_attempt)
    | input\.resumes\.(after|is_of_conversation|message_id|takes_later_messages)
    | query\ (spec|endstop\.declined|item|steering|trail)
    | signal\ message\.variant\.settings\.(after_untrusted|web_search)
    """,
    re.VERBOSE,
)


def exports():
    """Each name in the `__all__` of a public module, with its value."""
    modules = [importlib.import_module(f"endstop{suffix}") for suffix in PUBLIC_MODULES]
    named = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {name: value for name, value in named.items() if not INTERNAL.match(name)}


@cache
def modules():
    """Without the HTTP API's, whose bodies are shaped like the records that they carry."""
    names = (each.name for each in pkgutil.walk_packages(endstop.__path__, "endstop."))
    return [importlib.import_module(name) for name in names if not name.startswith("endstop.api.")]


def find(fits):
    """The one module-level object that `fits`, or None."""
    found = {id(value): value for module in modules() for value in vars(module).values() if fits(value)}
    assert len(found) <= 1, f"Several objects fit, so the search must be narrower: {list(found.values())}"
    return next(iter(found.values()), None)


def is_ours(value):
    return isinstance(value, type) and value.__module__.partition(".")[0] == "endstop"
