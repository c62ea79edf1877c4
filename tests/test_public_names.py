"""The public surface. A release may add to what is listed here, and never take from it."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

MODULES = [
    "endstop",
    *(f"endstop.{name}" for name in ["batch", "events", "memory", "models", "server", "testing", "tools"]),
]
# What Endstop's own modules use of each other. It is in no doc, and may change.
INTERNAL = re.compile(
    r"RunHandle\(|Adapter\.(adopt|body|open_client)|Plugin\.|MCPServer\.|tools\.Tool[.(]|\.attach|ToolContext\.|"
    r"server\.(SEARCH_ATTRIBUTES|ensure_local|find_binary|is_configured|running_local)"
)
PINNED = Path(__file__).with_name("public_names.txt")


def parameters(function):
    try:
        return f"({', '.join(name for name in inspect.signature(function).parameters if name != 'self')})"
    except ValueError:  # An exception class takes whatever the built-in one does.
        return ""


def describe(path, value):
    if inspect.isclass(value) and issubclass(value, BaseModel):
        yield f"{path}: {', '.join(value.model_fields)}"
    else:
        yield path + (parameters(value) if inspect.isclass(value) or inspect.isfunction(value) else "")
    for name, member in vars(value).items() if inspect.isclass(value) else ():
        if not name.startswith("_") and isinstance(member, property):
            yield f"{path}.{name}"
        elif not name.startswith("_") and inspect.isroutine(member):
            yield f"{path}.{name}{parameters(getattr(value, name))}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            lines = describe(f"{module.__name__}.{name}", getattr(module, name))
            yield from (line for line in lines if not INTERNAL.search(line))


def test_the_public_names_are_the_pinned_ones():
    assert sorted(surface()) == PINNED.read_text().splitlines()


def test_a_service_that_imports_the_client_loads_no_provider_sdk():
    program = "import sys; from endstop import Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert "temporalio" in loaded
    assert not {"anthropic", "openai", "genai_prices", "mcp", "typer", "opentelemetry.sdk"} & set(loaded)
