import json

import pytest

from endstop import AgentCancelledError, AgentResult, ConfigError, Usage
from endstop.batch import Item, identity
from endstop.batch.results import open_results

AGENT = identity.of_agent("desk", "queue")
ITEMS = [Item(id="a", input="Café"), Item(id="b", input="Tea")]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results.jsonl"


def finish(out, items=ITEMS, agent=AGENT):
    """Write the rows that are missing, and say which those were."""
    with open_results(out, agent, items) as results:
        for item in (unfinished := results.unfinished()):
            results.append(item, AgentResult(run_id=identity.of_run(results.batch, item), parsed="Done."))
    return [item.id for item in unfinished]


def batch_of(out):
    with open_results(out, AGENT, ITEMS) as results:
        return results.batch


def test_a_file_cut_at_any_byte_is_completed_to_the_same_bytes(out):
    finish(out)
    whole = out.read_bytes()
    for length in range(whole.index(b"\n"), len(whole) + 1):
        out.write_bytes(whole[:length])
        finish(out)
        assert out.read_bytes() == whole


@pytest.mark.parametrize("left", [b"", b'{"ru', b'{"run_id":"batch-12', b"\0\0\0"])
def test_a_batch_that_has_no_whole_row_keeps_its_id(out, left):
    batch = batch_of(out)
    out.write_bytes(left)
    assert batch_of(out) == batch and out.read_bytes() == b""


def test_a_file_that_is_moved_keeps_its_batch_and_a_new_file_is_a_new_batch(out):
    finish(out)
    batch = batch_of(out)
    assert batch_of(out.rename(out.with_name("moved.jsonl"))) == batch
    assert batch_of(out) != batch


def test_added_and_reordered_items_go_on_in_the_same_file(out):
    finish(out)
    assert finish(out, [Item(id="c", input="Milk"), *reversed(ITEMS)]) == ["c"]


@pytest.mark.parametrize(
    ("items", "agent", "message"),
    [
        (ITEMS, identity.of_agent("other", "queue"), "belongs to another batch"),
        (ITEMS, identity.of_agent("desk", "other"), "belongs to another batch"),
        (ITEMS[:1], AGENT, "Line 2 .* has the id 'b', which none of these inputs has"),
        ([ITEMS[0], Item(id="b", input="Edited")], AGENT, "Line 2 .* another input or context"),
        (
            [ITEMS[0], Item(id="b", input="Tea", context={"x": 1})],
            AGENT,
            "Line 2 .* another input or context",
        ),
    ],
)
def test_another_batchs_file_is_refused_and_left_as_it_is(out, items, agent, message):
    finish(out)
    out.write_bytes(before := out.read_bytes() + b'{"run_id')
    with pytest.raises(ConfigError, match=message):
        finish(out, items, agent)
    assert out.read_bytes() == before


@pytest.mark.parametrize("content", [b'{"id": "a", "input": "Tea"}', b"notes", b"id,input\na,Tea\n", b"\xff\xfe"])
def test_a_file_of_something_else_is_refused_and_left_as_it_is(out, content):
    out.write_bytes(content)
    with pytest.raises(ConfigError, match=r"Line 1 .* isn't a batch's result"):
        finish(out)
    assert out.read_bytes() == content


def test_a_repeated_row_is_refused(out):
    finish(out)
    out.write_bytes(out.read_bytes() * 2)
    with pytest.raises(ConfigError, match=r"Line 3 .* repeats the id 'a'"):
        finish(out)


def test_two_batches_cannot_write_one_file_even_by_two_names(out):
    (link := out.with_name("link.jsonl")).symlink_to(out)
    with open_results(out, AGENT, ITEMS), pytest.raises(ConfigError, match="Another batch is writing"):
        finish(link)
    assert finish(link) == ["a", "b"]


def test_a_place_that_cannot_hold_results_is_refused(out):
    with pytest.raises(ConfigError, match="isn't a regular file"):
        finish(out.parent)
    out.touch()
    with pytest.raises(ConfigError, match="Can't write"):
        finish(out / "below.jsonl")


def test_the_receipt_is_the_same_when_read_back(out):
    items = [Item(id=str(n), input="Go.") for n in range(1, 22)]
    with open_results(out, AGENT, items) as results:
        for n, item in reversed(list(enumerate(items[:20], 1))):
            error = AgentCancelledError(message="Cancelled.") if n < 4 else None
            usage = Usage(input_tokens=10, cost_usd=0.5)
            run_id = identity.of_run(results.batch, item)
            results.append(item, AgentResult(run_id=run_id, error=error, usage=usage, duration_ms=n))
        receipt = results.receipt()

    assert (receipt.endings, receipt.unfinished) == ({"success": 17, "cancelled": 3}, 1)
    assert (receipt.usage.input_tokens, receipt.usage.cost_usd) == (200, 10)
    assert (receipt.p50_ms, receipt.p95_ms) == (10, 19)
    assert json.loads(out.read_text().splitlines()[-1])["error"]["category"] == "cancelled"
    with open_results(out, AGENT, items) as results:
        assert results.receipt() == receipt
