"""Every package that Endstop imports is declared, and not merely brought by another."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# Where an extra's packages may be imported. Only pytest loads the fixtures.
EXTRAS = {
    "api/": "serve",
    **{
        f"files/decoding/{name}.py": "documents"
        for name in ("mail", "office", "rich_text", "text", "web_pages", "workbooks")
    },
    "files/encodings.py": "documents",
    "tools/mcp/": "mcp",
    "telemetry/setup.py": "otel",
    "live/valkey.py": "stream",
    "artifacts/s3.py": "s3",
    "testing/fixtures.py": "dev",
}
# Several packages share one top-level name. The first that fits counts.
SHARED = {
    "opentelemetry.exporter": "opentelemetry-exporter-otlp-proto-http",
    "opentelemetry.sdk": "opentelemetry-sdk",
    "opentelemetry": "opentelemetry-api",
}


def names(requirements):
    return {re.match(r"[\w.-]+", each)[0].lower().replace("_", "-") for each in requirements}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module


def test_every_imported_package_is_declared_where_it_is_needed():
    installed, undeclared = packages_distributions(), set()
    for path in (ROOT / "endstop").rglob("*.py"):
        place = path.relative_to(ROOT / "endstop").as_posix()
        extra = next((extra for start, extra in EXTRAS.items() if place.startswith(start)), None)
        declared = names([*PROJECT["dependencies"], *PROJECT["optional-dependencies"].get(extra, ())])
        for module in imports(path):
            if (top := module.partition(".")[0]) not in (*sys.stdlib_module_names, "annotationlib", "endstop"):
                shared = [package for start, package in SHARED.items() if module.startswith(start)]
                if not declared & names(shared[:1] or installed.get(top, [top])):
                    undeclared.add((place, module))
    assert undeclared == set()
