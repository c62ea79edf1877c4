"""What a provider ran by itself: it is untrusted at once, may span several replies, and gives an answer its sources.

A provider may pause a long reply, or leave a call of its own open until the agent's tools have answered. It goes on
only if no message comes between, so steering and notes wait for that reply's end.
"""

import re
from collections.abc import Iterable
from typing import Any

from pydantic_core import to_json

from endstop.loop import guards, untrusted
from endstop.loop.groups import Findings
from endstop.loop.state import State
from endstop.records.data import replace, size
from endstop.records.events import TurnKind
from endstop.records.findings import WEB_SEARCH, Citation, Gathered, bounded_citations, pages, unplaced
from endstop.records.messages import Turn, without_last_replies
from endstop.records.outcomes import Failed, Lost, Outcome, Replied
from endstop.records.transcript import after_last_turn


def mark_untrusted(state: State, outcome: Outcome) -> State:
    """The model read the results before it wrote the rest of this reply, so the reply's own calls are held up too."""
    names: Iterable[str] = ()
    if isinstance(outcome, Replied | Failed):
        calls = outcome.reply.turn.provider_calls if isinstance(outcome, Replied) else outcome.provider_calls
        names = [call.tool for call in calls]
    elif isinstance(outcome, Lost) and outcome.text and state.spec.settings.web_search:
        names = [WEB_SEARCH]  # Its text may be kept, and nobody knows what that was written from.
    return untrusted.read(untrusted.note(state, names)) if names else state


def replied(state: State, kind: TurnKind, turn: Turn) -> tuple[State, Turn]:
    """Return the state, and the whole reply of which `turn` is the latest piece."""
    if not state.rules.joins_paused_replies:
        return state, turn
    before, whole = state.findings.paused_reply, turn
    is_joined = state.spec.settings.protocol == "native"
    if before and is_joined and size(before.text + turn.text) <= state.rules.largest_text:
        citations = bounded_citations([*before.citations, *(each.moved(len(before.text)) for each in turn.citations)])
        whole = turn.model_copy(update={"text": before.text + turn.text, "citations": citations})
    paused = Turn(text=whole.text, citations=whole.citations) if kind == "paused" else None
    cited = unplaced([*state.findings.cited, *turn.citations]) if turn.citations else state.findings.cited
    new_pages = list(pages(turn.provider_calls))
    found = unplaced([*state.findings.found, *new_pages]) if new_pages else state.findings.found
    findings = Findings(paused_reply=paused, cited=cited, found=found)
    return state if findings == state.findings else state.with_(findings), whole


def take_up_paused_reply(state: State) -> State:
    """For a fork, whose first call goes on with it. Only a paused reply leaves the model's own words last."""
    messages = state.transcript.messages
    for piece in messages[len(without_last_replies(messages)) :]:
        assert isinstance(piece, Turn)
        state, _ = replied(state, "paused", piece)
    return state


def take_up(state: State, gathered: Gathered) -> State:
    """For a retry or a fork, which begins with a transcript that a summary may have taken these out of."""
    if gathered == Gathered():
        return state
    return state.with_(replace(state.findings, cited=gathered.cited, found=gathered.found))


def is_mid_reply(state: State) -> bool:
    """Whether the next request must have no new message. A last call to wrap up needs its note all the same."""
    messages = state.transcript.messages
    if not (state.rules.joins_paused_replies and (after := after_last_turn(messages))):
        return False
    last = messages[after - 1]
    assert isinstance(last, Turn)
    is_open = state.findings.paused_reply or any(call.status == "unfinished" for call in last.provider_calls)
    if not is_open or any(each.role == "user" for each in messages[after:]):
        return False
    return not (state.team.handing_to or guards.spent(state) or guards.must_wrap_up(state))


def of_answer(state: State, value: Any, reply: Turn) -> tuple[Citation, ...]:
    """An answer that is the reply's text has that text's citations.

    No provider cites inside a call's arguments. So any other answer has the sources that the run's replies cited, and
    the pages that were found whose addresses it holds.
    """
    if value == reply.text and not reply.calls:
        return reply.citations
    turns = [each for each in state.transcript.messages[state.transcript.task_index :] if isinstance(each, Turn)]
    cited = [*state.findings.cited, *(each for turn in turns for each in turn.citations)]
    if found := [*state.findings.found, *(each for turn in turns for each in pages(turn.provider_calls))]:
        text = to_json(value).decode()
        # An address must end there, or a site's front page would count wherever one of its pages does.
        cited += [each for each in found if re.search(re.escape(each.url) + r"(?![\w/%=&?-]|\.\w)", text)]
    return unplaced(cited)
