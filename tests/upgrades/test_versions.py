"""A released version of the loop never changes, and a newer one leaves its runs alone."""

import ast
import re
from dataclasses import fields, replace
from pathlib import Path

import pytest
from temporalio.client import WorkflowExecutionStatus

from endstop import AgentConfig, Turn, UserMessage, Worker, ask_user
from endstop.loop import compaction, core, opening
from endstop.loop.groups import GROUPS
from endstop.loop.state import State
from endstop.loop.versions import VERSIONS, latest
from endstop.records.encoding import encode
from endstop.records.messages import Call, Native, ToolResult
from endstop.records.spec import RunInput
from endstop.records.transcript import Transcript
from endstop.runs.finding.filters import ENDINGS
from tests.support.provider import call, say
from tests.support.runs import histories, seen
from tests.upgrades.tapes import FROZEN, changed_values, frozen_values, play

ADVICE = "This version is released. Put the change in a newer one: see docs/architecture.md."
LOOP = Path(core.__file__).parent


def changed(version, name, value):
    if name.startswith("words."):
        return replace(version, words=replace(version.words, **{name.removeprefix("words."): value}))
    return replace(version, **{name: value})


def other_than(value):
    match value:
        case bool():
            return not value
        case int() | float() | None:
            return (value or 0) + 1
        case str():
            return value + "!"
        case _:
            return tuple(value[:-1])


@pytest.mark.parametrize("number", FROZEN)
def test_a_released_version_keeps_its_numbers_and_words(number):
    assert changed_values(number) == [], ADVICE


@pytest.mark.parametrize("number", FROZEN)
def test_a_change_to_any_one_number_flag_or_sentence_is_noticed(number, monkeypatch):
    released = VERSIONS[number]
    for name, value in frozen_values(number).items():
        monkeypatch.setitem(VERSIONS, number, changed(released, name, other_than(value)))
        assert changed_values(number) == [name]


@pytest.mark.parametrize("number", FROZEN)
def test_a_released_version_decides_as_it_did(number):
    assert play(number) is None, ADVICE


# The values above can't show that the loop still heeds them. To change one here is like dropping its rule there.
SABOTAGE = {
    1: ["summarise_past", "first_backoff", "most_calls_at_once", "words.carry_on"],
    2: [
        *("takes_files", "takes_waits", "keeps_variant", "records_details", "waits_out_outages", "backs_off_when_lost"),
        *("drops_bad_thinking", "warns_of_estimates", "reads_request_tokens", "warns_of_call_limit"),
        *("checks_edits_in_context", "controls", "longest_retry_after", "most_queued", "most_undone_named"),
        *("words.handed_off", "words.slept", "words.woken", "words.not_delivered", "words.no_room_for_file"),
        *("words.interrupted_by_message", "words.withdrawn", "words.were_undone", "words.not_undone"),
        *("words.late_warning", "words.unreadable_input"),
    ],
    3: [
        *("queues_for_rate_limits", "knows_quotas", "ends_waits_on_time", "waits_at_start", "bounds_crashes"),
        *("rules_in_order", "gates_untrusted", "names_askings", "hooks_get_own_events", "pause_reaches_all"),
        *("finishes_undos", "decisions_stand", "retries_turns", "takes_steer_ids", "marks_users_text", "sets_aside"),
        *("tries_without_strict", "keeps_stopped_rounds", "replies_answer_questions", "drops_old_deliveries"),
        *("edits_keep_unset", "quotes_undone_calls", "forks_get_later_messages", "estimates_lost_calls"),
        *("asks_for_budget", "tells_of_cut_short", "defers_tools", "keeps_prefixes", "joins_paused_replies"),
        *("controls", "words.undo_may_have_run"),
    ],
}


@pytest.mark.parametrize(("number", "name"), [(number, name) for number in SABOTAGE for name in SABOTAGE[number]])
@pytest.mark.slow
def test_the_tapes_notice_a_change(number, name, monkeypatch):
    monkeypatch.setitem(VERSIONS, number, changed(VERSIONS[number], name, other_than(frozen_values(number)[name])))
    assert play(number) is not None


@pytest.mark.parametrize("path", sorted({*LOOP.glob("*.py")} - {LOOP / "versions.py"}), ids=lambda path: path.name)
def test_the_loop_has_no_sentence_or_threshold_outside_its_versions(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    assert not [text for text in constants if isinstance(text, str) and re.search(r"\w \w", text)]
    # The larger ones round a delay, bound an exponent, scale a checksum and make milliseconds.
    assert {number for number in constants if isinstance(number, int | float)} <= {0, 1, 2, 3, 16, 32, 1000}


def test_the_theory_lists_every_ending():
    assert set(re.findall(r"^    (\w+) +\w+\.\w+", core.__doc__, re.MULTILINE)) == set(ENDINGS)


def test_no_two_fields_of_the_state_share_a_stored_name():
    names = [field.name for kind in (State, *GROUPS) for field in fields(kind)]
    assert len(names) == len(set(names))


class Illustrated(UserMessage):
    """A message as a later release might have it."""

    pictures: tuple[str, ...] = ()

    @property
    def file_tokens(self):
        return 1_000 * len(self.pictures)


def test_messages_are_encoded_as_format_1_wrote_them():
    native = Native(api="a", model="m", items=({"z": [1.5, None], "a": "é"},))
    turn = Turn(text="\n", calls=(Call(id="c", name="n"),), native=native)
    assert encode(turn).decode() == (
        '{"role":"assistant","text":"\\n","calls":[{"id":"c","name":"n","arguments":"{}","provider_id":""}],'
        '"native":{"api":"a","model":"m","items":[{"z":[1.5,null],"a":"é"}],"stale":false}}'
    )
    assert encode(ToolResult(call_id="c", tool="n", status="ok", content="")).decode() == (
        '{"role":"tool","call_id":"c","tool":"n","status":"ok","content":"","partial":false,"verified":false,'
        '"artifact":null}'
    )


def test_a_new_field_changes_only_the_messages_that_use_it():
    plain, unused, used = UserMessage(text="Hi."), Illustrated(text="Hi."), Illustrated(text="Hi.", pictures=("p",))
    assert Transcript().add(unused).end == Transcript().add(plain).end
    assert encode(used) == encode(plain)[:-1] + b',"pictures":["p"]}'


def test_a_message_weighs_its_tokens_beside_its_bytes():
    state = opening.begin(latest(), RunInput(agent="a", input="Go."), "id", "uid", 0)
    after = state.add(Illustrated(text="Hi.", pictures=("p", "q")))
    assert after.transcript.size < 100
    assert compaction.load(after) - compaction.load(state) == after.transcript.size + 8_000
    assert after.transcript.weights(4) == [after.transcript.size + 8_000]


def newer():
    return replace(latest(), number=latest().number + 1, words=replace(latest().words, denied="New words."))


@pytest.mark.parametrize("options", [{}, {"max_history_events": 1}], ids=["one-execution", "continued"])
async def test_a_run_keeps_the_version_that_it_began_on(client, serve, provider, monkeypatch, options):
    agent = AgentConfig(name="agent", model="claude-sonnet-5-5", tools=[ask_user])
    provider.respond = lambda request: say("Done.") if request.results else call("ask_user", question="Sure?")
    async with Worker(client, [agent], **options):
        old = await client.start(agent, "Go.")
        await seen(old, "asked")
    version = newer()
    monkeypatch.setitem(VERSIONS, version.number, version)
    await serve(agent, **options)
    new = await client.start(agent, "Go.")
    for run, words in ((old, "A person denied this call."), (new, "New words.")):
        await run.deny((await seen(run, "asked")).pending.id)
        await run.result()
        assert provider.requests[-1].results == [f"[denied] {words}"]
        assert (await run.transcript())[2].content == words


async def test_a_worker_that_is_too_old_for_a_run_leaves_it_to_a_newer_one(client, serve, provider, monkeypatch):
    agent = AgentConfig(name="agent", model="claude-sonnet-5-5", tools=[ask_user])
    provider.script(call("ask_user", question="Sure?"), say("Done."))
    version = newer()
    monkeypatch.setitem(VERSIONS, version.number, version)
    async with Worker(client, [agent]):
        run = await client.start(agent, "Go.")
        asked = await seen(run, "asked")
    monkeypatch.delitem(VERSIONS, version.number)
    handle = client.temporal.get_workflow_handle(run.id)
    async with Worker(client, [agent]):
        await handle.signal("deny", asked.pending.id)
        async for event in handle.fetch_history_events(wait_new_event=True):
            if event.HasField("workflow_task_failed_event_attributes"):
                break
    assert (await handle.describe()).status == WorkflowExecutionStatus.RUNNING
    monkeypatch.setitem(VERSIONS, version.number, version)
    await serve(agent)
    assert (await run.result()).parsed == "Done."
    assert provider.requests[-1].results == ["[denied] New words."]
    assert len(await histories(client, run.id)) == 1
