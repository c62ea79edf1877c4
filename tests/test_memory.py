import contextlib
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from endstop.exceptions import ConfigError, EndstopError
from endstop.memory import Episode, SQLiteFeedback, SQLiteMemory
from tests.support.quick import examples

ANN = {"customer": "ann"}


def episode(id, input, output="done", **scores):
    return Episode(id=id, input=input, output=output, scores=scores)


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute(statement)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "memory.db"


@pytest.fixture
def memory(path):
    return SQLiteMemory(path, scope="customer", limit=2)


def test_the_most_relevant_runs_are_recalled_up_to_the_limit(memory):
    memory.store(ANN, episode("1", "Refund the broken kettle", "Refunded 30 dollars"))
    memory.store(ANN, episode("2", "Where is the parcel?", "At the café"))
    for n in "345":
        memory.store(ANN, episode(n, "Refund a toaster"))
    recalled = memory.recall(ANN, "Were my kettles refunded?")
    assert len(recalled) == 2
    assert recalled[0] == "Input: Refund the broken kettle\nOutput: Refunded 30 dollars"
    assert memory.recall(ANN, "CAFE") == ["Input: Where is the parcel?\nOutput: At the café"]
    assert memory.recall(ANN, "What is the weather?") == []


def test_tenants_never_mix(path):
    memory = SQLiteMemory(path, scope="customer")
    tenants = [1, "1", True, 0, "ann", "Ann", "ann OR bob", ["ann"]]
    for tenant in tenants:
        memory.store({"customer": tenant}, episode("same id", "kettle", repr(tenant)))
    for tenant in tenants:
        assert memory.recall({"customer": tenant}, "kettle") == [f"Input: kettle\nOutput: {tenant!r}"]
    assert SQLiteMemory(path, scope=None).recall(ANN, "kettle") == []
    assert SQLiteMemory(path, scope="team").recall({"team": "ann"}, "kettle") == []


@pytest.mark.parametrize("context", [{}, {"customer": None}, {"customer": ""}, {"Customer": "ann"}])
def test_a_context_without_the_scope_is_an_error(memory, context):
    with pytest.raises(ConfigError, match="scoped by 'customer'"):
        memory.recall(context, "")
    with pytest.raises(ConfigError, match="scoped by 'customer'"):
        memory.store(context, episode("1", "kettle"))


def test_no_scope_is_one_shared_memory(path):
    memory = SQLiteMemory(path, scope=None)
    memory.store(ANN, episode("1", "kettle"))
    assert len(memory.recall({}, "kettle")) == 1


@pytest.mark.parametrize(
    ("stored", "query"),
    [
        ("请给我的订单退款", "退款到了吗"),
        ("注文をキャンセルしたい", "キャンセルの状況"),
        ("환불을 요청합니다", "환불은 언제"),
        ("ขอคืนเงินค่าสินค้า", "คืนเงินได้ไหม"),
        ("Верните деньги", "где ДЕНЬГИ"),
        ("मुझे किताब चाहिए", "किताब कहाँ"),
        ("أريد استرداد المبلغ", "أين المبلغ"),
    ],
)
def test_other_scripts_are_found(memory, stored, query):
    memory.store(ANN, episode("1", stored))
    memory.store(ANN, episode("2", "天气很好 कुतुब"))
    assert memory.recall(ANN, query) == [f"Input: {stored}\nOutput: done"]


def test_any_text_can_be_stored_and_asked(path):
    memory = SQLiteMemory(path, scope=None, limit=1)

    @settings(derandomize=True, deadline=None, database=None, max_examples=examples(60))
    @given(st.text(st.characters(exclude_categories=())))
    @example('" OR shelf:* NEAR(a b) AND NOT ^x -y {terms} \0 \ud83d \u0301')
    @example(" ".join(f"w{n}" for n in range(150_000)))
    @example("字" * 1_000_000)
    def check(text):
        memory.store({}, episode(text[:50], f"{text} kettle", text))
        (note,) = memory.recall({}, f"{text} kettle")
        assert len(note.encode()) < 8_100

    check()


def test_feedback_gives_the_best_scored_of_the_relevant(path):
    feedback = SQLiteFeedback(path, scope="customer", limit=2)
    best = episode("best", "Refund the kettle and two mugs", tone=1.0, facts=0.8)
    for stored in [
        episode("fair", "Refund the kettle", tone=0.5),
        best,
        episode("good", "Refund a mug", tone=0.7, facts=float("nan")),
        episode("unrelated", "Change the address", tone=1.0),
    ]:
        feedback.store(ANN, stored)
    feedback.store({"customer": "bob"}, episode("bob's", "Refund the kettle", tone=1.0))
    found = feedback.examples(ANN, "Refund the kettle")
    assert [found[0], found[1].id, len(found)] == [best, "good", 2]
    assert SQLiteMemory(path, scope="customer").recall(ANN, "kettle") == []


def test_a_failed_or_ungraded_result_is_no_example(path):
    feedback = SQLiteFeedback(path, scope=None)
    for stored in [
        episode("zero", "kettle", tone=0),
        episode("none", "kettle"),
        episode("low", "kettle", tone=0.1),
    ]:
        feedback.store({}, stored)
    assert [found.id for found in feedback.examples({}, "kettle")] == ["low"]
    assert SQLiteFeedback(path, scope=None, above=0.5).examples({}, "kettle") == []


@pytest.mark.slow
def test_threads_and_processes_store_each_episode_once(path):
    code = (
        "import sys; from endstop.memory import Episode, SQLiteMemory\n"
        "memory = SQLiteMemory(sys.argv[1], scope=None); print(flush=True); input()\n"
        "for n in range(20): memory.store({}, Episode(id=str(n), input='kettle', output=str(n)))"
    )
    memory = SQLiteMemory(path, scope=None, limit=100)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", code, path], **pipes) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        other.stdout.readline()
        stored = pool.map(lambda n: memory.store({}, episode(str(n), "kettle", str(n))), [*range(10, 30)] * 2)
        other.communicate(b"\n")
        list(stored)
    assert other.returncode == 0
    assert sorted(int(note.split()[-1]) for note in memory.recall({}, "kettle")) == list(range(30))


def test_the_file_is_made_at_first_use_and_is_private(memory, path):
    assert not path.parent.exists()
    assert memory.recall(ANN, "kettle") == []
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_that_is_not_ours_to_use_is_refused(memory, path):
    memory.store(ANN, episode("1", "kettle"))
    execute(path, "PRAGMA user_version = 2")
    with pytest.raises(ConfigError, match=r"format 2.*Upgrade"):
        memory.recall(ANN, "kettle")
    path.unlink()
    execute(path, "CREATE TABLE orders (id)")
    with pytest.raises(ConfigError, match="another program's database"):
        memory.store(ANN, episode("1", "kettle"))
    path.write_text("some notes " * 100)
    with pytest.raises(EndstopError, match=r"memory\.db.*not a database"):
        memory.recall(ANN, "kettle")


@pytest.mark.parametrize("kind", [SQLiteMemory, SQLiteFeedback])
@pytest.mark.parametrize("bad", [{"scope": ""}, {"scope": 1}, {"limit": 0}, {"path": ":memory:"}])
def test_bad_settings_are_refused_where_they_are_given(kind, bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        kind(**{"path": "memory.db", "scope": None} | bad)


def test_what_is_forgotten_is_gone_from_the_file(path):
    memory, feedback = SQLiteMemory(path, scope="who"), SQLiteFeedback(path, scope="who")
    for number in range(60):  # Enough for the index to merge, and to leave free pages.
        secret = number % 10 == 0
        text = f"kettle {'qzxwv' if secret else 'other'}{number} " + " ".join(f"w{number}x{n}" for n in range(200))
        episode = Episode(id=f"{'gone' if secret else 'kept'}:{number}", input=text, output=text, scores={"a": 1})
        (memory if number % 20 else feedback).store({"who": number % 3}, episode)
    assert b"qzxwv" in path.read_bytes()
    assert (memory.forget([({}, ""), ({}, "%")]), memory.forget([({"who": 0}, "gone")])) == (0, 6)
    assert feedback.forget([({"who": 0}, "gone")]) == 0
    assert b"zxwv" not in path.read_bytes() and list(path.parent.iterdir()) == [path]
    assert "other59" in memory.recall({"who": 2}, "other59")[0]
