"""`evaluate`: a batch for each variant, and a verdict on each of its rows."""

import inspect
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from endstop.agent.config import AgentConfig
from endstop.batch import Item, Receipt, run_batch
from endstop.batch.parts import PastRun
from endstop.batch.running import CONCURRENCY
from endstop.client import Client, reader_of
from endstop.evals.cases import Case, mismatch
from endstop.evals.report import Report, Trial, summarise
from endstop.exceptions import ConfigError
from endstop.records.budget import count
from endstop.records.data import digest
from endstop.records.ids import check_existing_id
from endstop.records.result import AgentResult
from endstop.runs.reading import answer_types
from endstop.runs.reading.past import Past
from endstop.runs.starting import retry_fork
from endstop.tools.values import as_data

Grader = Callable[[Case, AgentResult[Any]], bool | str | Awaitable[bool | str]]


async def evaluate(
    client: Client,
    variants: AgentConfig[Any] | Mapping[str, AgentConfig[Any]],
    cases: Iterable[Case],
    *,
    repeats: int = 1,
    grader: Grader | None = None,
    min_score: float = 0.5,
    out: str | os.PathLike[str] | None = None,
    concurrency: int = CONCURRENCY,
    on_progress: Callable[[str, Receipt], object] | None = None,
) -> Report:
    """Run each case on each variant, with a worker in this process, and return the report.

    A run passes if it succeeds, its answer matches what is `expected`, all its own scores reach `min_score`, and
    `grader` agrees. A case with an input is an ordinary run, whose tools have their effects.

    Args:
        variants: An agent, or several under the names that the report is to give them.
        grader: Given a case and its typed result, returns True, or else False or the reason why it fails.
        out: A folder for each variant's results, from which an interrupted eval resumes.
        on_progress: Receives a variant's name and its receipt so far.

    Raises:
        ConfigError: An argument or a case is malformed, or a batch was stopped, as `run_batch` says.
        RunNotFoundError: A case's past run isn't there.
        ControlError: A case's past run can't be forked.
        ServerError: The Temporal server stayed unreachable, or it refused a request.
    """
    named = {variants.name: variants} if isinstance(variants, AgentConfig) else variants
    if not isinstance(named, Mapping) or not named or not all(isinstance(each, AgentConfig) for each in named.values()):
        raise ConfigError('Give an AgentConfig, or several by name: {"old": desk, "new": desk.with_(...)}.')
    items = await _items(client, list(cases), count(repeats, "repeats"))
    reports = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, agent in named.items():
            file = Path(out or scratch) / f"{digest(name)}.jsonl"
            progress = partial(on_progress, name) if on_progress else None
            options: dict[str, Any] = {"concurrency": concurrency, "own_worker": True, "on_progress": progress}
            receipt = await run_batch(client, agent, [item for item, _ in items], out=file, **options)
            if receipt.skipped:
                raise ConfigError(next(iter(receipt.skipped.values())))
            rows = {row["id"]: row for row in map(from_json, filter(bytes.strip, file.read_bytes().splitlines()))}
            trials = [await _trial(case, rows[item.id], agent, grader, min_score) for item, case in items]
            reports.append(summarise(name, trials))
    return Report(variants=tuple(reports))


async def _items(client: Client, cases: list[Case], repeats: int) -> list[tuple[Item, Case]]:
    """Past runs are looked at now, so that a wrong id costs no model call."""
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise ConfigError("Give a list of one or more `Case`s. For a file, pass read_cases(path).")
    past, items = Past(reader_of(client)), []
    for case in cases:
        if case.run:
            retry_fork.check_top_level(outline := await past.outline(check_existing_id(case.run)), "forked")
            await past.moment(outline, case.step)
        input = PastRun(case.run, case.step) if case.run else case.input
        ids = [case.id, *(f"{case.id} (repeat {number})" for number in range(2, repeats + 1))]
        items += [(Item(id=id, input=input, context=case.context), case) for id in ids]
    return items


async def _trial(
    case: Case, row: dict[str, Any], agent: AgentConfig[Any], grader: Grader | None, least: float
) -> Trial:
    result = AgentResult[Any].model_validate(row)
    why = _fault(case, result, agent, least)
    if grader and not why:
        said = grader(case, answer_types.typed(result, answer_types.shapes_of(agent)))
        if (said := await said if inspect.isawaitable(said) else said) is not True:
            if not isinstance(said, bool | str):
                raise ConfigError(f"An eval's grader returns True, False or a reason, not {said!r:.80}.")
            why = said or "the grader failed it"
    fields = {name: getattr(result, name) for name in ("run_id", "ending", "scores", "usage", "duration_ms")}
    return Trial(case=case.id, passed=not why, why=why or "", answer=result.parsed, **fields)


def _fault(case: Case, result: AgentResult[Any], agent: AgentConfig[Any], least: float) -> str | None:
    if result.error:
        return result.ending
    if case.expected is not None and (why := mismatch(from_json(to_json(as_data(case.expected))), result.parsed)):
        return why
    if agent.grader and not result.scores:
        return "its grader gave no score"
    return next(
        (f"{name} is {score:g}, under {least:g}" for name, score in result.scores.items() if score < least), None
    )
