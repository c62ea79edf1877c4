"""Write docs/reference from the docstrings of the public surface. Griffe reads the source, and this lays it out."""

import re
from functools import cache
from pathlib import Path

import griffe

from tests.surface.package import INTERNAL, exports
from tests.surface.python import SPECIAL_METHODS

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docs/reference"
NOTE = "<!-- `make reference` writes this page from the docstrings. Edit those instead. -->"
WIDTH = 110

FOR_ADAPTERS = ["records.models.Reply", "records.models.ToolSchema", "records.messages.Native"]
# Each page has what these modules define, in their order. The longest match wins, and "" takes the rest.
PAGES = {
    "agents": ("Define an agent", ["agent.config", "records.budget", "records.models", "agent", "files", "memory"]),
    "tools": ("Give it tools", ["tools.function", "tools.context", "tools"]),
    "runs": (
        "Start and control runs",
        ["runner", "client", "runs.handles.handle", "runs.handles.conversation", "runs", "quotas", "embedding"],
    ),
    "sync": ("Call it from blocking code", ["sync"]),
    "results": ("Read results and errors", ["records.result", "records", "records.errors", "exceptions"]),
    "events": ("Follow events", ["records.events"]),
    "serving": ("Run workers and servers", ["worker", "plugin", "api", "server", ""]),
    "testing": ("Test, evaluate and run batches", ["testing", "evals", "batch"]),
    "models": ("Add a provider", ["models.routing", "models.adapter", "models", *FOR_ADAPTERS]),
}
PREFIXES = [f"endstop.{module}".rstrip(".") + "." for _, modules in PAGES.values() for module in modules]
PAGE_OF = [page for page, (_, modules) in PAGES.items() for _ in modules]


def pages():
    """The text of each page, by its file's name."""
    names = {}
    for name in exports():
        names.setdefault(_find(name).path, name)
    found = {page: [] for page in PAGES}
    for path in sorted(names, key=lambda path: (_rank(path), path.rpartition(".")[0], _find(path).lineno)):
        found[PAGE_OF[_rank(path)]].append(names[path])
    texts, index = {}, ["| task | names |", "|---|---|"]
    for page, (title, _) in PAGES.items():
        entries = [block for name in found[page] for block in _entry(name)]
        texts[f"{page}.md"] = [f"# {title}", f"[All names](README.md) | {_links(found[page])}", *entries]
        index.append(f"| [{title}]({page}.md) | {_links(found[page], f'{page}.md')} |")
    texts["README.md"] = ["# Python reference", "Every public name, by task. All others are private.", "\n".join(index)]
    return {file: "\n\n".join([NOTE, *filter(None, blocks)]) + "\n" for file, blocks in texts.items()}


@cache
def _package():
    return griffe.load("endstop", search_paths=[ROOT], docstring_parser="google", allow_inspection=False)


def _find(name):
    found = _package()[name.removeprefix("endstop.")]
    return found.final_target if found.is_alias else found


def _rank(path):
    return PREFIXES.index(max(filter(f"{path}.".startswith, PREFIXES), key=len))


def _links(names, file=""):
    return ", ".join(f"[`{name.split('.')[-1]}`]({file}#{name.replace('.', '').lower()})" for name in names)


def _entry(name):
    yield f"## {name}"
    if not (item := _find(name)).is_class:
        yield from (_code(_signatures(item)), *_prose(item))
        return
    members = {key: each for key, each in _members(item).items() if not INTERNAL.match(f"{name}.{key}")}
    lines = [f"    {_field(each)}" for each in members.values() if _is_field(each)]
    constructor = item.all_members.get("__init__")
    is_written = constructor and constructor.lineno and constructor.runtime
    if is_written and not INTERNAL.match(f"{name}(") and not _is_handle(constructor):
        lines += ["    " + line for line in "\n".join(_signatures(constructor)).splitlines()]
    bases = ", ".join(str(base) for base in item.bases if not re.match(r"_|Data\b", str(base)))
    yield _code([f"class {item.name}{f'({bases})' if bases else ''}{':' if lines else ''}", *lines])
    yield from _prose(item)
    for key, member in members.items():
        if not _is_field(member):
            yield from (f"### {item.name}.{key}", _code(_signatures(member)), *_prose(member))


def _members(cls):
    """Its own, and those of its private bases. A public base has its own entry."""
    public = {_find(name).path for name in exports()}
    found = {}
    for base in [*(each for each in reversed(cls.mro()) if each.path not in public), cls]:
        found |= base.members
    shown = {key: each for key, each in found.items() if key in SPECIAL_METHODS or not key.startswith("_")}
    return {key: each for key, each in shown.items() if key != "model_config"}


def _is_handle(constructor):
    """Users get these from a client, and never make one."""
    return constructor.parent.name.endswith(("Handle", "Conversation"))


def _is_field(member):
    return member.is_attribute and "property" not in member.labels and not _wrapped(member)


def _wrapped(item):
    """The async method of which this is the blocking form, if it is one."""
    if item.is_attribute and re.match(r"_blocking\(", str(item.value)):
        return _find(item.value.arguments[0].canonical_path)
    return None


def _field(item):
    value = re.sub(r"^added\((.*)\)$", r"\1", str(item.value))
    has_default = item.value is not None and item.labels & {"class-attribute", "module-attribute"}
    return item.name + (f": {item.annotation}" if item.annotation else "") + (f" = {value}" if has_default else "")


def _signatures(item):
    if method := _wrapped(item):
        return [each.removeprefix("async ") for each in _signatures(method)]
    if item.is_attribute:
        return [_field(item).replace(" | ", "\n    | ") if item.parent.is_module else _field(item)]
    first, *others = item.overloads or [item]
    # Among many overloads, the same long list of options would hide what they differ in.
    return [_signature(first), *(_signature(each, lists_options=len(others) < 4) for each in others)]


def _signature(function, *, lists_options=True):
    parts, kinds = [], griffe.ParameterKind
    for each in function.parameters:
        star = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if lists_options and str(each.annotation).startswith("Unpack["):
            options = _members(_find(each.annotation.slice.canonical_path)).values()
            parts += [] if any(part.startswith("*") for part in parts) else ["*"]
            parts += [f"{option.name}: {option.annotation} = ..." for option in options]
        else:
            default = f" = {each.default}" if each.default is not None and not star else ""
            parts.append(star + each.name + (f": {each.annotation}" if each.annotation else "") + default)
    marks = "".join(f"@{label}\n" for label in ("classmethod", "staticmethod") if label in function.labels)
    start = f"{'async ' if 'async' in function.labels else ''}def {function.name}("
    end = f") -> {function.returns}" if function.name != "__init__" else ")"
    line = start + ", ".join(parts) + end
    return marks + (line if len(line) <= WIDTH else "\n".join([start, *(f"    {part}," for part in parts), end]))


def _code(lines):
    """Not `python`, which marks the blocks that run as tests."""
    return "\n".join(["```py", *lines, "```"])


def _prose(item):
    if method := _wrapped(item):
        yield f"`{method.parent.name}.{method.name}`, blocking."
    options = {"warnings": False, "returns_named_value": False, "returns_multiple_items": False}
    for section in item.docstring.parse(**options) if item.docstring else ():
        if section.kind == "text":
            yield section.value
        elif section.kind in ("returns", "yields"):
            yield f"{section.kind.value.title()}: {section.value[0].description}"
        else:
            yield f"{section.kind.value.title()}:"
            items = [(getattr(each, "name", each.annotation), each.description) for each in section.value]
            yield "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in items)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for file, text in pages().items():
        (FOLDER / file).write_text(text)
