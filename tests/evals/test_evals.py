"""Evals, diffs, exported runs, and a batch's second chance."""

import json

import pytest
from pydantic import BaseModel, Field

import endstop
from endstop import AgentConfig, Allow, Ask, ConfigError, Deny, Rewrite, RunNotFoundError, tool
from endstop.batch import run_batch
from endstop.evals import Case, Trial, evaluate, read_cases
from endstop.evals.cases import mismatch
from endstop.evals.report import summarise
from endstop.records.usage import Usage
from endstop.testing import export, replay
from tests.support.provider import call, calls, hang, http_error
from tests.support.runs import seen

LOG = []


class Total(BaseModel):
    cents: int
    note: str = ""


@tool(approval=lambda cents: cents > 100)
def charge(cents: int) -> str:
    LOG.append(cents)
    return "Charged."


till = AgentConfig(name="till", model="compat/good", tools=[charge], output_schema=Total)


@pytest.fixture(autouse=True)
def empty_log():
    LOG.clear()


def cashier(request):
    """It charges the number that it is given, and the model `bad` gets the answer wrong from 3 up."""
    cents = int(request.user_texts[0])
    if not request.results:
        return call("charge", cents=cents)
    return call("submit_output", cents=cents + (request.model == "bad" and cents >= 3))


async def test_variants_are_compared_and_a_past_run_is_only_rehearsed(client, run, provider, tmp_path):
    provider.respond = cashier
    await (past := await run(till, "4")).result()
    cases = [Case(id=str(n), input=str(n), expected={"cents": n}) for n in (1, 2, 3)]
    cases.append(Case(id="past", run=past.id, expected={"cents": 4}))
    variants = {"good": till, "bad": till.with_(model="compat/bad")}

    def grader(case, result):
        return result.parsed.cents != 2 or "Two is unlucky."

    report = await evaluate(client, variants, cases, repeats=2, grader=grader, out=tmp_path)
    good, bad = report.variants
    assert (good.pass_rate, bad.pass_rate, bad.endings, good.usage.llm_calls) == (0.75, 0.25, {"success": 8}, 16)
    assert [(change.case, change.before, change.after) for change in report.changes()] == [("3", 1, 0), ("past", 1, 0)]
    assert {trial.why for trial in bad.trials[2:6]} == {"Two is unlucky.", "the answer's cents is 4, not 3"}
    assert (LOG.count(4), report.changes(report)) == (1, [])
    asked = len(provider.requests)
    assert await evaluate(client, variants, cases, repeats=2, grader=grader, out=tmp_path) == report
    with pytest.raises(RunNotFoundError):
        await evaluate(client, till, [Case(id="1", input="9"), Case(id="2", run="nobody")])
    assert len(provider.requests) == asked


def test_the_interval_is_wilsons_and_counts_cases():
    def trials(repeats):
        common = {"run_id": "", "ending": "success", "usage": Usage(), "duration_ms": 1}
        return [Trial(case=str(n), passed=n < 8, **common) for n in range(10)] * repeats

    for repeats in (1, 5):
        found = summarise("a", trials(repeats))
        assert (found.pass_rate, round(found.low, 3), round(found.high, 3)) == (0.8, 0.49, 0.943)


@pytest.mark.parametrize(
    ("expected", "answer", "matches"),
    [
        (" paris", "Paris", True),
        ("5", 5, True),
        (1.5, "1.50", True),
        ("TRUE", True, True),
        ({"a": {"b": 1}}, {"a": {"b": 1, "c": 2}, "d": 3}, True),
        ("007", "7", False),
        (1, True, False),
        ([1], [1, 2], False),
        ({"a": None}, {}, False),
        ("Paris", {"city": "Paris"}, False),
    ],
)
def test_what_counts_as_the_expected_answer(expected, answer, matches):
    assert (mismatch(expected, answer) is None) == matches


def test_cases_are_read_as_a_spreadsheet_saves_them(tmp_path):
    text = 'ID; Input ;Expected;Run;Notes\r\na;Grüße;"{""cents"": 1}";;x\r\nb;;yes;ticket-1;\r\n;;;;\r\n'
    (file := tmp_path / "cases.csv").write_bytes(text.encode("utf-8-sig"))
    assert read_cases(file) == [
        Case(id="a", input="Grüße", expected={"cents": 1}),
        Case(id="b", run="ticket-1", expected="yes"),
    ]
    for bad, cause in (
        ("input,Run ID\na,b\n", "Name it 'run'"),
        ("input,expect\na,b\n", "Did you mean 'expected'"),
        ("id,expected\n1,b\n", "line 2: Case '1' needs"),
    ):
        file.write_text(bad)
        with pytest.raises(ConfigError, match=cause):
            read_cases(file)


async def test_a_batch_retries_its_failed_rows_and_its_receipt_has_scores(client, provider, tmp_path):
    def flaky(request):
        return http_error(400) if request.results and request.user_texts[0] == "2" else cashier(request)

    provider.respond, out = flaky, tmp_path / "out.jsonl"
    graded = till.with_(name="graded", grader=lambda answer, context: {"even": answer.cents % 2 == 0})
    first = await run_batch(client, graded, ["1", "2", "3"], out=out, own_worker=True)
    assert (first.endings["llm_permanent_error"], first.scores["even"].below_half) == (1, 2)
    provider.respond = cashier
    second = await run_batch(client, graded, ["1", "2", "3"], out=out, own_worker=True, retry_failed=True)
    assert (second.endings, second.usage.llm_calls, sorted(LOG)) == ({"success": 3}, 7, [1, 2, 3])
    assert (second.scores["even"].count, round(second.scores["even"].mean, 2)) == (3, 0.33)
    assert sorted(json.loads(line)["parsed"]["cents"] for line in out.read_text().splitlines()) == [1, 2, 3]
    assert await run_batch(client, graded, ["1", "2", "3"], out=out, own_worker=True, retry_failed=True) == second


async def test_a_diff_says_where_a_fork_parts(run, provider):
    provider.respond = cashier
    await (original := await run(till, "3")).result()
    same, other = await original.fork(), await original.fork(step=2, model="compat/bad", instructions="Add one.")
    for each in (same, other):
        await each.result()
    assert (await endstop.diff(original, same)).parts_at is None
    found = await endstop.diff(original, other)
    assert (found.parts_at, found.parts_in, found.setup) == (2, "calls", ("model", "instructions"))
    assert (found.left.answer["cents"], found.right.answer["cents"]) == (3, 4)
    assert (found.right.usage.llm_calls, found.right.inherited_usage) == (1, found.left.rounds[0].usage)


async def test_an_exported_run_replays_with_no_model_or_tool_and_notices_changes(run, provider, tmp_path):
    both = calls(("charge", {"cents": 500}), ("charge", {"cents": "x"}), ("charge", {"cents": 13}))
    provider.script(both, call("submit_output", cents="x"), call("submit_output", cents=500))
    guarded = till.with_(
        name="guarded",
        policy=lambda call, context: Deny() if call.arguments["cents"] == context["unlucky"] else Allow(),
        accept=lambda answer, context: Ask(),
    )
    original = await run(guarded, context={"unlucky": 13})
    await original.approve((await seen(original, "asked")).pending.id)
    await original.approve((await seen(original, "asked", 2)).pending.id, {"cents": 499})
    await original.result()
    await export(original, file := tmp_path / "run.json")
    assert ((await replay(guarded, file)).parsed, LOG, len(provider.requests)) == (Total(cents=499), [500], 3)

    class Small(BaseModel):
        cents: int = Field(le=100)

    for changes, difference in (
        ({"policy": None}, "call_3 to charge was denied, and now is allowed"),
        ({"tools": [tool(charge.function)]}, "call_1 to charge was put to a person, and now is allowed"),
        ({"policy": lambda call, context: Rewrite({"cents": 900})}, "call_1 to charge had other arguments"),
        ({"tools": []}, "call_1 to charge was ok, and now is unknown_tool"),
        ({"output_schema": Small}, "It ended in success, and now in"),
        ({"accept": None}, "Its answer was"),
    ):
        with pytest.raises(AssertionError, match=difference):
            await replay(guarded.with_(**changes), file)


async def test_a_cancelled_run_and_its_retry_replay_as_they_ended(run, provider, tmp_path):
    provider.script(call("charge", cents=1), hang(), call("charge", cents=2), call("submit_output", cents=3))
    original = await run(till)
    await provider.until(requests=2)
    await original.cancel()
    await original.result()
    await (again := await original.retry()).result()
    for each, ending in ((original, "cancelled"), (again, "success")):
        await export(each, tmp_path / "run.json")
        assert (await replay(till, tmp_path / "run.json")).ending == ending
