"""Ids are stored, so each form is written out here as the releases made it."""

from uuid import UUID

from endstop.records import ids
from endstop.records.data import digest

RANDOM = UUID("3f2a9c1b7d4e4000800000000000beef")
BATCH = "batch-0123abcd-3f2a9c1b7d4e"


def test_each_kind_of_id_keeps_its_form():
    assert ids.new_run_id("desk", RANDOM) == "desk-3f2a9c1b7d4e"
    assert ids.sub_agent_id("a", ids.numbered_call_id(3)) == "a/call_3"
    assert (ids.undo_id("a"), ids.undo_id("a", 57)) == ("a/undo", "a/undo@57")
    assert ids.undo_ids_through("a/undo@57-3") == ["a/undo@57", "a/undo@57-2", "a/undo@57-3"]
    assert (ids.next_undo_id("a/undo"), ids.id_above("a/undo-2"), ids.next_undo_id("a")) == ("a/undo-2", "a", None)
    assert [ids.retry_id(id) for id in ("a", "a/retry", "a/retry-9")] == ["a/retry", "a/retry-2", "a/retry-10"]
    assert ids.fork_id("a", RANDOM) == "a/fork-3f2a9c1b"
    assert ids.confined_meanings("a/b/retry", "c") == ["a/b/retry", "a/b/retry~c", "a/b~c/retry", "a~c/b/retry"]
    assert ids.new_batch_id("batch-0123abcd", RANDOM) == BATCH
    assert [ids.numbered_row_id(f"{BATCH}-ff.2/retry", n) for n in (1, 3)] == [f"{BATCH}-ff", f"{BATCH}-ff.3"]
    assert (ids.run_queue("a"), ids.chat_queue("a")) == (f"endstop-run-{digest('a')}", f"endstop-chat-{digest('a')}")
    assert ids.batch_queue(BATCH) == f"endstop-{BATCH}"


def test_an_id_is_parsed_as_it_was_built():
    above = {"a/call_1/undo": "a/call_1", "a/undo@5": "a", "a/call_12": "a", "a/retry": None, "/undo": None}
    assert {id: ids.id_above(id) for id in above} == above
    some = ["a.b", "a.b/call_1", "a.b/call_1/undo", "a.b/retry-2/fork-3f2a9c1b", "a.b/retry/call_1", "axb/call_1"]
    assert [id for id in some if ids.is_part_of(id, "a.b")] == some[:3]
    assert [id for id in some if ids.is_sub_agent_of(id, "a.b")] == ["a.b/call_1"]
    assert [id for id in some if ids.is_copy_of(id, "a.b")] == ["a.b/retry-2/fork-3f2a9c1b"]
    nested = ids.nested_id("call_2", "call_1.call_7")
    assert (nested, ids.outer_call_id(nested), ids.inner_id(nested)) == (
        "call_2.call_1.call_7",
        "call_2",
        "call_1.call_7",
    )
    assert (ids.batch_id_of(f"{BATCH}-ff"), ids.batch_id_of("batch-7")) == (BATCH, None)
