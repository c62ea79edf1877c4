"""The names that are set or used outside Python's imports: variables, search attributes and pytest fixtures."""

import ast
import re
from functools import cache
from pathlib import Path

import endstop
from endstop import server
from endstop.testing import fixtures

VARIABLE = re.compile(r"ENDSTOP_[A-Z_]+|[A-Z]+_(API_KEY|AUTH_TOKEN|BASE_URL)")


def describe():
    for file in sorted(Path(endstop.__file__).parent.rglob("*.py")):
        if file != Path(fixtures.__file__):  # It sets variables, and reads none.
            yield from ((f"variable {name}", {}) for name in _variables(file))
    yield from ((f"search attribute {name}", {}) for name in server.SEARCH_ATTRIBUTES)
    yield from ((f"fixture {name}", {}) for name in vars(fixtures) if name.startswith("endstop_"))


@cache
def _variables(file):
    """The strings that are a variable's whole name. A `setting=` only names one for an error's message."""
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    mentions = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "setting"]
    constants = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in mentions]
    return [text for text in constants if VARIABLE.fullmatch(text)]
