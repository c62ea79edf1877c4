"""The three workloads: each is a job, and the scripted replies that its requests get in turn."""

import json
import random
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.bill.job import Job
from benchmarks.real_conversations.recordings import instructions, recordings
from tests.support.provider import Request, Step, call, calls, say

WORDS = "invoice supplier total goods net gross order terms delivery account price unit tax due paid credit".split()  # noqa: SIM905


class Workload(NamedTuple):
    title: str
    job: Job
    replies: list[Step | Callable[[Request], Step]]


def conversations(count: int) -> Workload:
    chosen, replies = list(recordings().values())[:count], []
    for recording in chosen:
        for reply in (recording.messages[at] for at in recording.replies):
            functions = [each["function"] for each in reply.get("tool_calls") or ()]
            replies.append(
                calls(*((each["name"], each["arguments"]) for each in functions), text=reply["content"] or "")
            )
        replies += [say("The recording ends here.")] * recording.ends_on_a_result
    # The provider refuses an empty result, and the contenders would otherwise differ in what they make of one.
    results = [result or "(no output)" for recording in chosen for result in recording.results]
    job = Job(instructions(), [each.questions for each in chosen], "airline", results, is_conversation=True)
    return Workload(f"{len(chosen)} real conversations", job, replies)


def long_run(rounds: int = 98) -> Workload:
    """It is long enough for Endstop to send both of its notes on the budget of calls."""
    job = Job(_text(0, 6_000), [["Read every page."]], "reader", [_text(n + 1, 4_000) for n in range(rounds)])
    return Workload(
        f"a run of {rounds} rounds", job, [*(call("read_page", number=n) for n in range(rounds)), say("Done.")]
    )


def documents(count: int = 50) -> Workload:
    def answer(request: Request) -> Step:
        """A contender asks for its type through a tool, or as the format of the text."""
        invoice = {"supplier": "Acme", "total_cents": 100}
        return calls((request.tools[0], invoice)) if request.tools else say(json.dumps(invoice))

    job = Job(_text(0, 6_000), [[_text(n + 1, 12_000)] for n in range(count)], is_typed=True)
    return Workload(f"{count} documents", job, [answer] * count)


def _text(seed: int, length: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=length // 4))[:length].strip()
