import asyncio
import os
import re

import psutil
import pytest

from endstop.records.data import size
from endstop.tools import files
from endstop.tools.base import ToolError
from endstop.tools.context import ToolContext
from endstop.tools.workspace import workspace_tools
from tests.support.calls import call, is_alive, until

RUNAWAY = "(a+)+$"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/src").mkdir(parents=True)
    (tmp_path / "root/src/app.py").write_text("import os\nprint('Needle')\n")
    return tmp_path / "root"


@pytest.fixture
def use(root):
    tools = {tool.name: tool for tool in workspace_tools(root)}
    return lambda name, ctx=None, **arguments: call(tools[name], ctx, **arguments)


@pytest.fixture
def outside(root):
    """A neighbour whose name starts like the root's, with several ways that lead to it."""
    folder = root.with_name("root-private")
    folder.mkdir()
    (folder / "secret.txt").write_text("needle outside")
    (root / "door").symlink_to(folder)
    (root / "note").symlink_to(folder / "secret.txt")
    (root / "loop").symlink_to(root / "loop")
    return folder


async def all_pages(use, name, **arguments):
    lines, position = [], {}
    while True:
        page = await use(name, **arguments, **position)
        assert size(page) < 12_200
        *body, last = page.split("\n")
        if not last.startswith("[There"):
            return [*lines, *body, last]
        lines += body
        position = {key: int(value) for key, value in re.findall(r"(offset|line|column):? (\d+)", last)}


def test_the_tools_may_be_repeated_and_need_no_approval(root):
    assert [(tool.name, tool.idempotent, tool.approval) for tool in workspace_tools(root)] == [
        (name, True, False) for name in ("list_files", "read_file", "search_files")
    ]


@pytest.mark.slow
async def test_files_are_listed_read_and_searched(use, root):
    assert await use("list_files") == "src/\nsrc/app.py (26 bytes)"
    assert await use("read_file", path="src/app.py") == "1: import os\n2: print('Needle')"
    assert await use("read_file", path=str(root / "src/app.py"), line=2) == "2: print('Needle')"
    assert await use("search_files", pattern=r"needle\W") == "src/app.py:2: print('Needle')"
    assert await use("search_files", pattern="os", path="src/app.py") == "src/app.py:1: import os"
    assert await use("search_files", pattern="NEEDLE") == "[No hits.]"
    assert await use("search_files", pattern="needle", glob="*.md") == "[No hits.]"


@pytest.mark.parametrize("glob", ["*.py", "**/*.py", "src/**/*.py", "./src/*", "app.py"])
async def test_globs_are_taken_as_they_are_meant(use, glob):
    assert await use("list_files", glob=glob) == "src/app.py (26 bytes)"


@pytest.mark.parametrize("name", ["list_files", "read_file", "search_files"])
async def test_no_path_leaves_the_root(use, outside, name):
    pattern = {"pattern": "needle"} if name == "search_files" else {}
    for path in ["..", "../root-private/secret.txt", "../missing", str(outside), "door", "door/..", "note"]:
        with pytest.raises(ToolError, match="outside the workspace"):
            await use(name, path=path, **pattern)
    for path in ["loop", "loop/../note", "a\0b", "x" * 5000]:
        with pytest.raises(ToolError, match=r"Can't open|not a valid path|outside the workspace"):
            await use(name, path=path, **pattern)


@pytest.mark.slow
async def test_walking_follows_only_links_to_files_inside(use, root, outside):
    (root / "alias.py").symlink_to("src/app.py")
    assert "secret" not in await use("list_files")
    hits = await use("search_files", pattern="needle")
    assert hits == "alias.py:2: print('Needle')\nsrc/app.py:2: print('Needle')"


@pytest.mark.slow
async def test_clutter_is_skipped_unless_it_is_asked_for(use, root):
    for name in (".git/HEAD", "node_modules/index.js", "py311/pyvenv.cfg"):
        (root / name).parent.mkdir()
        (root / name).write_text("needle")
    assert (await use("list_files")).count("(skipped") == 3
    assert await use("search_files", pattern="needle") == "src/app.py:2: print('Needle')"
    assert await use("search_files", pattern="needle", path=".git") == ".git/HEAD:1: needle"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.slow
async def test_other_encodings_and_line_ends_read_the_same(use, root, encoding):
    (root / "menu.txt").write_bytes("café\r\ncrème\r\n".encode(encoding))
    assert await use("read_file", path="menu.txt") == "1: café\n2: crème"
    assert await use("search_files", pattern="^café$") == "menu.txt:1: café"


@pytest.mark.slow
async def test_a_search_reads_shift_jis(use, root):
    (root / "names.csv").write_bytes("id,name\n1,山田太郎\n".encode("cp932"))
    assert await use("search_files", pattern="山田") == "names.csv:2: 1,山田太郎"


@pytest.mark.slow
async def test_what_is_not_text_is_named_and_not_searched(use, root):
    (root / "image.png").write_bytes(b"\x89PNG\0\0\0\x01needle")
    (root / "empty").touch()
    os.mkfifo(root / "pipe")
    complaints = {"image.png": "binary file of 14 bytes", "pipe": "not a regular file", "src": "a folder"}
    for path, complaint in (complaints | {"gone": "There is no gone"}).items():
        with pytest.raises(ToolError, match=complaint):
            await use("read_file", path=path)
    assert await use("read_file", path="empty") == "[The file is empty.]"
    assert await use("search_files", pattern="needle") == "src/app.py:2: print('Needle')"


@pytest.mark.slow
async def test_paging_gives_everything_once(use, root):
    lines = [f"row {n} {'é' * 100}" for n in range(250)] + ["ab" * 20_000 + "end", "", "last"]
    (root / "big.txt").write_text("\n".join(lines))
    read = "\n".join(await all_pages(use, "read_file", path="big.txt"))
    assert re.sub(r"\n\d+\+: ", "", read) == "\n".join(f"{n}: {text}" for n, text in enumerate(lines, 1))
    hits = await all_pages(use, "search_files", pattern="^row")
    assert hits == [f"big.txt:{n}: {text}" for n, text in enumerate(lines[:250], 1)]
    assert re.fullmatch(r"big.txt:251 \(column 39921\): (ab)+end", await use("search_files", pattern="end$"))

    for n in range(800):
        (root / f"src/{n:04}.log").touch()
    assert await all_pages(use, "list_files", glob="*.log") == [f"src/{n:04}.log (0 bytes)" for n in range(800)]


async def test_a_huge_file_is_not_read_whole(use, root):
    with (root / "huge.log").open("w") as file:
        file.write("line\n" * 20_000)
        file.truncate(2**36)
    assert (await use("read_file", path="huge.log")).startswith("1: line\n2: line")
    ctx = ToolContext()
    reading = asyncio.create_task(use("read_file", ctx, path="huge.log", line=10**9))
    ctx.cancelled.set()
    with pytest.raises(ToolError, match="cancelled"):
        await reading


async def test_mistakes_are_explained(use):
    with pytest.raises(ToolError, match="not a regular expression"):
        await use("search_files", pattern="print(")
    with pytest.raises(ToolError, match="ends before line 9"):
        await use("read_file", path="src/app.py", line=9)


@pytest.mark.slow
async def test_a_runaway_pattern_is_stopped(use, root, monkeypatch):
    monkeypatch.setattr("endstop.tools.workspace.SEARCH_SECONDS", 0.3)
    (root / "trap.txt").write_text("a" * 80 + "!")
    with pytest.raises(ToolError, match="stopped unfinished"):
        await use("search_files", pattern=RUNAWAY)


@pytest.mark.slow
async def test_cancelling_a_search_ends_its_process(use, root):
    def searchers():
        return [p for p in psutil.Process().children() if is_alive(p.pid) and files.__file__ in p.cmdline()]

    (root / "trap.txt").write_text("a" * 80 + "!")
    task = asyncio.create_task(use("search_files", pattern=RUNAWAY))
    await until(searchers)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert searchers() == []


@pytest.mark.slow
async def test_ignored_files_are_skipped_unless_they_are_asked_for(use, root):
    (root / "out").mkdir()
    (root / ".gitignore").write_text("# Built\n*.log\n!\nbad\\\n/out/\n")
    (root / "src/.gitignore").write_text("!kept.log\n")
    for name in ("a.log", "src/b.log", "src/kept.log", "out/c.txt"):
        (root / name).write_text("marker")
    for path in (".", "src"):
        assert await use("search_files", pattern="marker", path=path) == "src/kept.log:1: marker"
    assert await use("list_files", glob="*.log") == "src/kept.log (6 bytes)"
    assert await use("search_files", pattern="marker", path="out") == "out/c.txt:1: marker"
    assert await use("read_file", path="a.log") == "1: marker"


@pytest.mark.slow
async def test_secret_files_are_never_opened(use, root):
    (root / ".aws").mkdir()
    secret = [".env", "src/.env.local", "prod.env", "tls.pem", "secrets.toml", ".aws/credentials"]
    secret += [".env~", "tls.pem.bak", "service-account.json", "terraform.tfvars", ".git/config"]
    (root / ".git").mkdir(exist_ok=True)
    for name in (*secret, ".env.example"):
        (root / name).write_text("API_KEY=1")
    (root / "settings").symlink_to(".env")
    assert await use("search_files", pattern="api_key") == ".env.example:1: API_KEY=1"
    assert await use("list_files", glob="*env*") == ".env.example (9 bytes)"
    for path in (*secret, "settings"):
        with pytest.raises(ToolError, match="may hold secrets"):
            await use("read_file", path=path)
        with pytest.raises(ToolError, match="may hold secrets"):
            await use("search_files", pattern="api_key", path=path)
