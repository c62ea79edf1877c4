"""Each page's Python runs from top to bottom, on a real server and a scripted provider."""

import ast
import asyncio
import importlib
import inspect
import re
import sys
import types
from contextlib import nullcontext
from pathlib import Path

import pytest

from endstop import AgentResult, Worker
from endstop.models import routing
from tests.support.provider import Search, call, say
from tests.support.samples import image, pdf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These pages build one agent. Each block is a file, or more of one, and its first line has the file's name.
TUTORIAL = [ROOT / f"docs/{name}.md" for name in ("tools", "answers", "budgets", "control", "testing", "services")]


def answer(**output):
    return call("submit_output", **output)


def refunding(order_id, cents):
    return [call("order_read", order_id=order_id), call("refund", order_id=order_id, cents=cents)]


KETTLE = answer(refund_cents=4_500, reply="I'm sorry about the kettle. I have refunded it.")
# What the model says on each page of the tutorial.
TUTORIAL_SCRIPTS = {
    "tools.md": [*refunding("1042", 4_500), say("I'm sorry about the kettle. I have refunded $45.00.")],
    "answers.md": [*refunding("1042", 4_500), answer(refund_cents=4_500, reply="See https://shop.example."), KETTLE],
    "budgets.md": [call("order_read", order_id="1042")],
    "control.md": [*refunding("1043", 12_900), answer(refund_cents=12_900, reply="Sorry!")],
    "testing.md": [],
    "services.md": [*refunding("1042", 4_500), KETTLE],
}
TOMLLIB = ("https://docs.python.org/3/library/tomllib.html", "tomllib")
# What the model says on each other page. A page must use all of it.
SCRIPTS = {
    "README.md": [call("order_read", order_id="1042"), answer(refund_cents=4_500, reply="Sorry!")],
    "batch.md": [say("Done.")],
    "budget-details.md": [say("The second."), say("All are in order.")],
    "control-details.md": [say("Refunded."), say("A receipt.")],
    "conversations.md": [say("On its way."), call("transfer_to_billing"), say("Refunded.")],
    "costs.md": [say("Refunded.")],
    "database.md": [say("Refunded.")],
    "deleting.md": [say("Refunded.")],
    "effects.md": [
        call("book_room", hotel="Harbour"),
        call("find_hotels", city="Oslo"),
        say("No."),
        say("Briefly."),
        say("On its way."),
        say("Soon."),
    ],
    "embedding.md": [answer(reply="On its way.")] * 2,
    "endings.md": [answer(value=[2, 3, 5])],
    "evals.md": [say("Paris"), say("Lyon")],
    "inputs.md": [call("delivery_note", number="7"), answer(vendor="Acme", cents=1), say("Sorry."), say("Acme.")],
    "local-models.md": [say('{"type": "final_answer", "output": {"item": "kettle", "cents": 4500}}')],
    "memory.md": [say("Refunded.")],
    "models.md": [say("Sorry.", thinking="It came broken.")],
    "quotas.md": [say("Refunded.")],
    "tenants.md": [say("Refunded.")],
    "waiting.md": [call("export", table="orders"), say("Exported.")],
    "web-search.md": [say("It came in 3.11.", searches=(Search("tomllib", (TOMLLIB,)),), cites=(("3.11", TOMLLIB),))],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


async def run_tests(names, request):
    for name, test in names.items():
        if name.startswith("test_"):
            await test(*map(request.getfixturevalue, inspect.signature(test).parameters))


def files_of(pages):
    """The files that a reader has after following these pages."""
    files = {}
    for page in pages:
        for code in blocks(page, "python"):
            name = re.match(r"# (\w+\.py)", code)[1]
            files[name] = files.get(name, "") + code
    return files


@pytest.mark.parametrize("page", TUTORIAL, ids=lambda page: page.name)
async def test_the_tutorial_prints_what_it_shows(page, client, provider, monkeypatch, tmp_path, request, capsys):
    (tmp_path / "desk.py").write_text(files_of(TUTORIAL[: TUTORIAL.index(page) + 1])["desk.py"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "desk", raising=False)
    request.addfinalizer(lambda: sys.modules.pop("desk", None))
    desk = importlib.import_module("desk").desk
    provider.script(*TUTORIAL_SCRIPTS[page.name])

    # That page has its reader start a worker in another terminal.
    async with Worker(client, [desk]) if page.name == "services.md" else nullcontext():
        for name, code in files_of([page]).items():
            if name != "desk.py":
                # In a thread, since a script may call `asyncio.run`.
                await asyncio.to_thread(exec, compile(code, name, "exec"), names := {"__name__": "__main__"})
                await run_tests(names, request)

    assert not provider.steps
    assert capsys.readouterr().out.startswith("".join(blocks(page, "text")))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in TUTORIAL], ids=lambda page: page.name
)
async def test_the_code_runs(page, client, provider, monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRACKER_TOKEN", "token")
    if page.name in ("database.md", "quotas.md"):  # Only the local server brings a database of its own.
        monkeypatch.setenv("ENDSTOP_DATABASE_URL", f"sqlite:///{tmp_path / 'endstop.db'}")
    monkeypatch.setitem(sys.modules, "page", module := types.ModuleType("page"))
    routes = dict(routing.routes)
    request.addfinalizer(lambda: (routing.routes.clear(), routing.routes.update(routes)))
    (tmp_path / "tickets.csv").write_text("input\nWhere is my order?\n")
    (tmp_path / "note.png").write_bytes(image())
    (tmp_path / "scan.pdf").write_bytes(pdf())
    provider.script(*SCRIPTS.get(page.name, ()))

    for code in blocks(page, "python"):
        ran = eval(compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
        if inspect.iscoroutine(ran):
            await ran
    await run_tests(vars(module), request)
    assert not provider.steps
    assert not [each for each in vars(module).values() if isinstance(each, AgentResult) and each.error]


def test_the_documented_result_has_exactly_the_real_fields():
    [example] = blocks(ROOT / "docs/json.md", "json")
    result = AgentResult.model_validate_json(example)
    assert result.model_dump(exclude_unset=True) == result.model_dump()
    assert set(re.findall(r'"(\w+)":', example)) == set(re.findall(r'"(\w+)":', result.model_dump_json()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
