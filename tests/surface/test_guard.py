"""The guard fails for each kind of break, and passes compatible changes. Each case changes the real package."""

import dataclasses
import inspect
from enum import IntEnum
from typing import Literal

import pytest
import typer
from pydantic import BaseModel, Field, computed_field, create_model

import endstop
from endstop import memory
from tests.surface import commands, environment, package, pins, python, rows, wire
from tests.surface.rules import breaks

pytestmark = pytest.mark.slow  # Each test describes the whole surface afresh.


@pytest.fixture
def guard():
    """`guard(part)` describes that part now, and gives a function that lists what has broken since."""

    def begin(part, before=None):
        before = before or pins.surface([part])
        return lambda: {(each.name, each.fact) for each in breaks(before, pins.surface([part]))}

    return begin


@pytest.fixture(scope="module")
def todays_json():
    return pins.surface([wire])


@pytest.fixture
def swap(monkeypatch):
    """Put another object wherever the package has this one."""

    def swap(old, new):
        for module in (endstop, *package.modules()):
            for name in [name for name, value in vars(module).items() if value is old]:
                monkeypatch.setattr(module, name, new)

    return swap


def remade(model, *, without=None, named=None, **changes):
    """A model like `model`, with other fields or another name."""
    fields = {name: (field.annotation, field) for name, field in model.model_fields.items() if name != without}
    computed = {name: computed_field(each.wrapped_property) for name, each in model.model_computed_fields.items()}
    made = create_model(
        named or model.__name__, __module__="endstop.moved", __validators__=computed, **fields | changes
    )
    for name in model.__class_vars__:
        setattr(made, name, getattr(model, name))
    return made


async def same(self, id, reason="", *, by=""): ...
def synchronous(self, id, reason="", *, by=""): ...
async def other_default(self, id, reason="No.", *, by=""): ...
async def now_required(self, id, reason, *, by=""): ...
async def new_required(self, id, reason="", *, by="", team): ...
async def renamed(self, id, why="", *, by=""): ...
async def inserted(self, id, team="", reason="", *, by=""): ...
async def keyword_only(self, id, *, reason="", by=""): ...
async def positional_only(self, id, /, reason="", *, by=""): ...
async def new_optional(self, id, reason="", *, by="", team=""): ...
async def loosened(self, id="", reason="", by=""): ...


@pytest.mark.parametrize(
    ("method", "broken"),
    [
        (synchronous, {("", "kind")}),
        (other_default, {("(reason)", "default")}),
        (now_required, {("(reason)", "default"), ("(reason)", "required")}),
        (new_required, {("(team)", "required")}),
        (renamed, {("(reason)", "exists")}),
        (inserted, {("(reason)", "position")}),
        (keyword_only, {("(reason)", "position")}),
        (positional_only, {("(id)", "by_name")}),
        (new_optional, set()),
        (loosened, set()),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_changed_signature(guard, monkeypatch, method, broken):
    monkeypatch.setattr(endstop.RunHandle, "deny", same)
    since = guard(python)
    monkeypatch.setattr(endstop.RunHandle, "deny", method)
    assert since() == {(f"endstop.{kind}Handle.deny{name}", fact) for name, fact in broken for kind in ("Run", "Turn")}


def test_a_name_that_is_no_longer_exported(guard, monkeypatch):
    since = guard(python)
    monkeypatch.setattr(endstop, "__all__", [name for name in endstop.__all__ if name != "ask_user"])
    assert since() == {("endstop.ask_user", "exists")}


def test_an_exception_that_loses_a_base(guard, swap):
    since = guard(python)
    swap(endstop.ConfigError, type("ConfigError", (endstop.EndstopError,), {}))
    changed = ("endstop.ConfigError", "endstop.CodecError", "endstop.batch.StoppedByQuotaError")
    assert since() == {(name, "bases") for name in changed}


def test_an_option_key_that_is_dropped(guard, monkeypatch):
    since = guard(python)
    [options] = inspect.signature(endstop.Worker).parameters["options"].annotation.__args__
    monkeypatch.delitem(options.__annotations__, "artifacts")
    assert since() == {("endstop.Worker(artifacts)", "exists"), ("endstop.EndstopPlugin(artifacts)", "exists")}


def test_a_default_behind_the_options_of_tool(guard, monkeypatch):
    since = guard(python)
    monkeypatch.setitem(endstop.tools.Tool.__init__.__kwdefaults__, "idempotent", True)
    assert since() == {("endstop.tool(idempotent)", "default")}


def test_a_default_that_a_factory_makes(guard, monkeypatch):
    since = guard(python)
    [budget] = [field for field in dataclasses.fields(endstop.AgentConfig) if field.name == "budget"]
    monkeypatch.setattr(budget, "default_factory", lambda: endstop.Budget(max_llm_calls=5))
    assert since() == {("endstop.AgentConfig(budget)", "default")}


def test_an_attribute_that_is_no_longer_set(guard, monkeypatch):
    def constructor(self, message, *, attempted=True):
        self.was_attempted = attempted

    since = guard(python)
    monkeypatch.setattr(endstop.models.ParseError, "__init__", constructor)
    assert since() == {("endstop.models.ParseError.attempted", "exists")}


def test_a_new_method_breaks_only_a_protocol(guard, monkeypatch):
    since = guard(python)
    for cls in (memory.Memory, memory.SQLiteMemory):
        monkeypatch.setattr(cls, "search", lambda self, context: None, raising=False)
    assert since() == {("endstop.memory.Memory.search", "required")}


def parameter(command, name):
    return next(each for each in command.params if each.name == name)


def narrow(option, annotation):
    option.type_descriptor = dataclasses.replace(option.type_descriptor, annotation=annotation)


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        (lambda cli: cli.pop("pause"), ("pause", "exists")),
        (lambda cli: parameter(cli["run"], "model").opts.remove("-m"), ("run -m", "exists")),
        (lambda cli: setattr(parameter(cli["list"], "limit"), "default", 20), ("list --limit", "default")),
        (lambda cli: setattr(parameter(cli["list"], "limit"), "min", 1), ("list --limit", "min")),
        (lambda cli: setattr(parameter(cli["dev"], "sources"), "required", True), ("dev <1>", "required")),
        (lambda cli: cli["start"].params.reverse(), ("start <1>", "metavar")),
        (lambda cli: cli["pause"].params.append(parameter(cli["batch"], "out")), ("pause --out", "required")),
        (lambda cli: narrow(parameter(cli["run"], "protocol"), Literal["json"]), ("run --protocol", "values")),
        (lambda cli: cli["pause"].params.append(parameter(cli["deny"], "reason")), None),
        (lambda cli: cli.update(halt=cli["pause"]), None),
    ],
)
def test_a_changed_command(guard, monkeypatch, change, broken):
    build = typer.main.get_command

    def changed(app):
        change((root := build(app)).commands)
        return root

    since = guard(commands)
    monkeypatch.setattr(typer.main, "get_command", changed)
    assert (f"$ endstop {broken[0]}", broken[1]) in since() if broken else since() == set()


def test_a_changed_exit_status(guard, swap):
    since = guard(commands)
    old = package.find(commands._is_exit_status)
    numbers = {status.name: 4 if status == 3 else status.value for status in old}
    swap(old, IntEnum("Renamed", numbers, module="endstop.cli.moved"))
    assert since() == {("exit status no_server", "value")}


def test_a_variable_that_is_only_mentioned(guard, monkeypatch, tmp_path):
    for name, source in [("before", "get('ENDSTOP_HOME')"), ("after", "get('ENDSTOP_DIR', setting='ENDSTOP_HOME')")]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(source)
    monkeypatch.setattr(endstop, "__file__", str(tmp_path / "before/__init__.py"))
    since = guard(environment)
    monkeypatch.setattr(endstop, "__file__", str(tmp_path / "after/__init__.py"))
    assert since() == {("variable ENDSTOP_HOME", "exists")}


@pytest.mark.parametrize(("kind", "name", "shown"), [("signals", "pause", "signal"), ("queries", "status", "query")])
def test_a_signal_or_query_that_is_gone(guard, monkeypatch, kind, name, shown):
    since = guard(wire)
    monkeypatch.delitem(getattr(wire.workflow_definition(), kind), name)
    assert (f"{shown} {name}", "exists") in since()


MODELS = {
    "json Pending": lambda: endstop.Pending,
    "input": lambda: wire.model_with(wire.INPUT),
    "signal deny": lambda: wire.signal_model("deny"),
    "query events": lambda: wire.model_with(wire.WRITTEN["query events"]),
}


@pytest.mark.parametrize(
    ("model", "changes", "broken"),
    [
        ("json Pending", {"without": "reason"}, ("reason", "exists")),
        ("json Pending", {"reason": (str, Field("", serialization_alias="why"))}, ("reason", "exists")),
        ("json Pending", {"tool": (str | None, ...)}, ("tool", "writes")),
        ("json Pending", {"tool": (str, "")}, ("tool", "always")),
        ("json Pending", {"kind": (Literal["approval", "question"], ...)}, ("kind", "values")),
        # The copy has only the fields of the original, and `call_id` is computed there.
        ("json Pending", {"urgent": (bool, False), "call_id": (str, ...)}, None),
        ("input", {"after": (str, None)}, ("after", "reads")),
        ("input", {"team": (str, ...)}, ("team", "required")),
        ("input", {"named": "Request", "team": (str, "")}, None),
        ("signal deny", {"without": "by"}, ("by", "exists")),
        ("signal deny", {"reason": (str, ...)}, ("reason", "required")),
        ("signal deny", {"named": "Refusal", "id": (str | int, ...)}, None),
        ("query events", {"more": (int, 0)}, ("more", "writes")),
        ("query events", {"named": "Page", "total": (int, ...)}, None),
    ],
)
def test_a_changed_json_field(guard, swap, todays_json, model, changes, broken):
    since = guard(wire, todays_json)
    swap(old := MODELS[model](), remade(old, **changes))
    assert (f"{model}.{broken[0]}", broken[1]) in since() if broken else since() == set()


def test_a_batch_row_that_loses_a_field(guard, monkeypatch):
    since = guard(rows)
    fields = BaseModel.__iter__
    monkeypatch.setattr(endstop.AgentResult, "__iter__", lambda self: (f for f in fields(self) if f[0] != "scores"))
    assert since() == {("batch row.scores", "exists")}


def test_a_release_is_pinned_only_once(monkeypatch, tmp_path):
    monkeypatch.setattr(pins, "RELEASES", tmp_path)
    pins.write_release("9.0")
    assert pins.releases() == {"9.0": pins.surface()}
    with pytest.raises(FileExistsError):
        pins.write_release("9.0")
