"""What a rehearsal did otherwise than its original, and the counts of that over many."""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

from endstop.activities.tool_calls.rehearsal import NOT_RECORDED
from endstop.batch import rehearsing
from endstop.batch.funds import with_earlier_tries
from endstop.batch.parts import PastRun
from endstop.client import Client, reader_of
from endstop.evals.judging import Verdict
from endstop.exceptions import RunNotFoundError
from endstop.models.normalise import argument_object
from endstop.records.data import Data
from endstop.records.result import AgentResult
from endstop.records.spec import FIND_TOOLS
from endstop.records.usage import Usage
from endstop.runs.handles import diffing
from endstop.runs.handles.conversation import run_or_turn
from endstop.runs.reading import effects
from endstop.runs.reading.undos import Journals

Part = Literal["ending", "tools", "arguments", "answer"]


class ComparedCall(Data):
    """A tool call of an original or of its rehearsal, or of a sub-agent of theirs, as the model made it."""

    tool: str
    arguments: dict[str, Any]


class Comparison(Data):
    """A rehearsal against its original, whose `ending`, `answer`, `scores` and `usage` are here.

    Attributes:
        verdict: "worse" or "better" only if an ending, an expected answer or a grader says so.
        changed: What differs. "tools" is how often some tool was called, and "arguments" is what one was called with.
        fields: If both answers are objects, the fields that differ.
        new_ending: The rehearsal's.
        kept_usage: What the rounds before the case's step had cost, which the rehearsal didn't spend again.
        dropped_calls: Those that only the original made. The order of calls doesn't count.
        added_calls: Those that only the rehearsal made.
        unrecorded_calls: Those that got `not_run`, since the original had no result for them. What the model did
            after such a call isn't what it would do for real.
    """

    run: str
    message_id: str | None
    verdict: Verdict
    changed: tuple[Part, ...]
    fields: tuple[str, ...]
    ending: str
    new_ending: str
    answer: Any
    scores: dict[str, float]
    usage: Usage
    kept_usage: Usage
    dropped_calls: tuple[ComparedCall, ...]
    added_calls: tuple[ComparedCall, ...]
    unrecorded_calls: tuple[ComparedCall, ...]


class ComparisonTotals(Data):
    """Of a variant's `count` rehearsals, how many had each verdict, and in how many each part changed.

    Attributes:
        endings: By each change of ending, such as "success to max_llm_calls".
        fields: By each field of the answer.
        unrecorded: How many made a call that had no recorded result.
        usage_before: What the originals spent.
        usage_after: What the rehearsals spent, with the rounds that they kept.
    """

    count: int
    worse: int
    better: int
    changed: int
    same: int
    endings: dict[str, int]
    tools: int
    arguments: int
    answers: int
    fields: dict[str, int]
    unrecorded: int
    usage_before: Usage
    usage_after: Usage


async def compare(
    client: Client,
    past: PastRun,
    after: AgentResult[Any],
    verdict: Callable[[AgentResult[Any], AgentResult[Any]], Awaitable[Verdict]],
) -> Comparison | None:
    """Return None if the original is still going. Raise a `RunNotFoundError` if it or its rehearsal has gone."""
    outline = await rehearsing.outline(client, past)
    if not outline.result:
        return None
    original, journal = run_or_turn(client.get(past.run), past.message_id), reader_of(client).journal
    before = await original.result()
    old = await _calls(journal, past.run, outline.after, past.step)
    tries = with_earlier_tries(after.run_id)
    new = [call for id in tries for call in await _calls(journal, id, was_stopped=id != after.run_id)]
    dropped, added = _only_in(old, new), _only_in(new, old)
    dropped_tools, added_tools = Counter(call.tool for call in dropped), Counter(call.tool for call in added)
    is_other_answer = not (before.error or after.error) and _answer(before) != _answer(after)
    differs: dict[Part, bool] = {
        "ending": before.ending != after.ending,
        "tools": dropped_tools != added_tools,
        "arguments": bool(dropped_tools & added_tools),
        "answer": is_other_answer,
    }
    kept = (await diffing.diff(original, client.get(tries[0]))).right.inherited_usage if past.step > 1 else Usage()
    return Comparison(
        run=past.run,
        message_id=past.message_id,
        verdict=await verdict(before, after) if any(differs.values()) else "same",
        changed=tuple(part for part, is_other in differs.items() if is_other),
        fields=_other_fields(before.parsed, after.parsed),
        ending=before.ending,
        new_ending=after.ending,
        answer=before.parsed,
        scores=before.scores,
        usage=before.usage,
        kept_usage=kept,
        dropped_calls=dropped,
        added_calls=added,
        unrecorded_calls=tuple(_shown(each) for each in new if each.result and each.result.content == NOT_RECORDED),
    )


def totals(rehearsals: Sequence[tuple[Comparison, Usage]]) -> ComparisonTotals | None:
    """Each comparison comes with what its rehearsal spent."""
    if not (found := [compared for compared, _ in rehearsals]):
        return None
    verdicts, parts = Counter(each.verdict for each in found), Counter(part for each in found for part in each.changed)
    endings = Counter(f"{each.ending} to {each.new_ending}" for each in found if "ending" in each.changed)
    return ComparisonTotals(
        count=len(found),
        worse=verdicts["worse"],
        better=verdicts["better"],
        changed=verdicts["changed"],
        same=verdicts["same"],
        endings=dict(endings.most_common()),
        tools=parts["tools"],
        arguments=parts["arguments"],
        answers=parts["answer"],
        fields=dict(Counter(field for each in found for field in each.fields).most_common()),
        unrecorded=sum(bool(each.unrecorded_calls) for each in found),
        usage_before=sum((each.usage for each in found), Usage()),
        usage_after=sum((each.kept_usage + spent for each, spent in rehearsals), Usage()),
    )


async def _calls(
    journal: Journals, run_id: str, after: int = 0, step: int = 1, *, was_stopped: bool = False
) -> list[effects.CallRecord]:
    """The calls of a run or a turn from a step on, with those of the sub-agents that they started.

    If a quota stopped the run, its retry calls each unfinished sub-agent again, so only that second call counts.
    """
    found = []
    for made in (await effects.read(journal, run_id, after, one_turn=after > 0)).calls.values():
        # How the model came by a deferred tool is no part of what it did.
        is_search_for_tools = made.asked.name == FIND_TOOLS and made.started.read_only
        if made.started.step >= step and not is_search_for_tools:
            if not (was_stopped and made.child and made.result and made.result.status != "ok"):
                found.append(made)
            if made.child:
                with suppress(RunNotFoundError):
                    found += await _calls(journal, made.child.run_id, was_stopped=was_stopped)
    return found


def _only_in(these: Sequence[effects.CallRecord], those: Sequence[effects.CallRecord]) -> tuple[ComparedCall, ...]:
    unmatched, found = [_shown(each) for each in those], []
    for call in map(_shown, these):
        if call in unmatched:
            unmatched.remove(call)
        else:
            found.append(call)
    return tuple(found)


def _shown(made: effects.CallRecord) -> ComparedCall:
    return ComparedCall(tool=made.asked.name, arguments=argument_object(made.asked))


def _answer(result: AgentResult[Any]) -> tuple[str | None, str]:
    return result.terminal, _text(result.parsed.strip() if isinstance(result.parsed, str) else result.parsed)


def _other_fields(before: Any, after: Any) -> tuple[str, ...]:
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return ()
    both = before.keys() & after.keys()
    return tuple(name for name in before | after if name not in both or _text(before[name]) != _text(after[name]))


def _text(value: Any) -> str:
    """As JSON, since Python takes True for 1."""
    return json.dumps(value, sort_keys=True)
