"""Having the workers take deleted runs out of memory and feedback."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from temporalio.client import Client
from temporalio.common import RawValue, WorkflowIDConflictPolicy

from endstop.exceptions import RunNotFoundError
from endstop.records import ids
from endstop.records.data import digest, size
from endstop.records.forgetting import Forget, Forgotten
from endstop.records.limits import PROMPT_LIMIT
from endstop.records.steps import home_key
from endstop.runs.deleting.members import Member
from endstop.runs.reading import decoding
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, ReplayError, translated
from endstop.workflows import forget
from endstop.workflows.wire import pack, unpack

# How long a deletion waits for a worker to take its request, and then for the stores.
WORKER_PATIENCE = 5.0
STORE_PATIENCE = 30.0
ANSWER = "The worker's answer"


async def requests(
    reader: Reader, members: Sequence[Member], queue_of: Callable[[str], str]
) -> list[tuple[str, Forget]]:
    """Return what to ask the workers to forget, each request with its task queue.

    There is one request for each queue and agent, or several if one would be too large.
    """
    runs: dict[tuple[str, str, bool], dict[str, tuple[dict[str, Any], str]]] = defaultdict(dict)
    for member in members:
        queue, refs, with_team = queue_of(member.at.description.task_queue), member.remembered, False
        if member.turns:
            refs, with_team = [*refs, *member.turns], True
        if member.has_expired_executions:  # Whoever had a conversation's early turns can no longer be read.
            with suppress(ReplayError, RunNotFoundError):
                state = (await reader.replay(member.at)).state
                hands_off = state.team.path or any(tool.name.startswith("transfer_to_") for tool in state.spec.tools)
                if state.chat.answered and (refs or state.spec.has_stores or hands_off):
                    refs, with_team = [*refs, state.run], True
        for ref in refs:
            run = (ref.context, ref.uid)
            runs[queue, home_key(ref.key) if with_team else ref.key, with_team][digest(run)] = run
    return [
        (queue, Forget(key=key, with_team=with_team, runs=part))
        for (queue, key, with_team), each in runs.items()
        for part in _parts(list(each.values()))
    ]


async def ask(client: Client, queue: str, request: Forget) -> tuple[Forgotten, tuple[str, str] | None]:
    """Ask the workers. Return their answer, and the id and execution of its workflow if that has ended."""
    id = ids.forget_id(queue, request)
    start = partial(
        client.start_workflow,
        forget.WORKFLOW,
        pack(request),
        id=id,
        task_queue=queue,
        result_type=RawValue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
    )
    with translated(id), decoding.by_codec(client.data_converter, ANSWER):
        handle, began = await patiently(start), time.monotonic()
        while (now := await patiently(handle.describe)).close_time is None:
            waited, tries = time.monotonic() - began, now.raw_description.pending_activities
            if tries and tries[0].HasField("last_failure"):
                why = str(await client.data_converter.decode_failure(tries[0].last_failure))
            elif not tries and waited > WORKER_PATIENCE and now.history_length < 5:
                why = "No worker has taken the request."
            elif waited > STORE_PATIENCE:
                why = "That is under way."
            else:
                await asyncio.sleep(0.05)
                continue
            waiting = (
                f"The memory and feedback of agent {request.key!r} aren't deleted yet. {why} The workflow {id} keeps "
                f"trying, with any worker that has the agent on the task queue {queue!r}. It holds the runs' context."
            )
            return Forgotten(remains=(waiting,)), None
        answer = decoding.checked(await patiently(handle.result), ANSWER)
    return unpack(Forgotten, answer), (id, now.run_id)


def _parts(runs: list[tuple[dict[str, Any], str]]) -> Iterator[tuple[tuple[dict[str, Any], str], ...]]:
    start = total = 0
    for end, run in enumerate(runs):
        if total and total + size(run) > PROMPT_LIMIT:
            yield tuple(runs[start:end])
            start, total = end, 0
        total += size(run)
    yield tuple(runs[start:])
