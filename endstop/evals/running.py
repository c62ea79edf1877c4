"""`evaluate`: a batch for each variant, and a trial from each of its rows."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from pydantic_core import from_json

from endstop.agent.config import AgentConfig
from endstop.batch import Item, Receipt, rehearsing, run_batch
from endstop.batch.parts import PastRun
from endstop.batch.running import CONCURRENCY
from endstop.client import Client, reader_of
from endstop.evals import comparing
from endstop.evals.cases import Case
from endstop.evals.folders import results_folder
from endstop.evals.judging import UNGRADED, Grader, Judge, is_ungraded
from endstop.evals.report import Report, Trial, summarise
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records.budget import count
from endstop.records.data import digest
from endstop.records.ids import check_existing_id
from endstop.records.labels import EVAL_LABEL
from endstop.records.result import AgentResult
from endstop.runs.reading.past import Past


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
    `grader` agrees. A case with an input is an ordinary run, whose tools have their effects. A past run or
    turn is rehearsed, with no effect, and compared with its original.

    Args:
        variants: An agent, or several under the names that the report is to give them.
        grader: Given a case and its typed result, returns True, or else False or the reason why it fails.
            If a rehearsal's answer has changed, it is given the original's result too.
        out: A folder for each variant's results, from which an interrupted eval resumes.
        on_progress: Receives a variant's name and its receipt so far.

    Raises:
        ConfigError: An argument or a case is malformed, or a batch was stopped, as `run_batch` says.
        StoppedByQuotaError: A quota's money is spent. With no `out`, the message names a folder to resume from.
        RunNotFoundError: A case's past run isn't there. A picked case is only skipped, unless all of them are.
        ControlError: A case's past run can't be forked.
        ServerError: The Temporal server stayed unreachable, or it refused a request.
    """
    named = {variants.name: variants} if isinstance(variants, AgentConfig) else variants
    if not isinstance(named, Mapping) or not named or not all(isinstance(each, AgentConfig) for each in named.values()):
        raise ConfigError('Give an AgentConfig, or several by name: {"old": desk, "new": desk.with_(...)}.')
    items = await _items(client, list(cases), count(repeats, "repeats"))
    trials: dict[str, list[Trial]] = {name: [] for name in named}
    skipped: dict[str, str] = {}
    options: dict[str, Any] = {"concurrency": concurrency, "own_worker": True, "labels": {EVAL_LABEL: "true"}}
    with results_folder(out, "`out`") as folder:
        for name, agent in named.items():
            file = folder / f"{digest(name)}.jsonl"
            options["on_progress"] = partial(on_progress, name) if on_progress else None
            receipt = await run_batch(client, agent, [item for item, _ in items], out=file, **options)
            for item, case in items:
                if (why := receipt.skipped.get(item.id)) and not case.run:
                    raise ConfigError(why)
                if why:
                    skipped[case.id] = why
            rows = {row["id"]: row for row in map(from_json, filter(bytes.strip, file.read_bytes().splitlines()))}
            judge = Judge(agent, grader, min_score)
            for item, case in (pair for pair in items if pair[1].id not in skipped):
                if is_ungraded(result := _result(rows[item.id])):
                    skipped[case.id] = UNGRADED
                    continue
                try:
                    trials[name].append(await _trial(client, case, result, judge))
                except RunNotFoundError as error:
                    if case.run_uid is None:
                        raise
                    skipped[case.id] = str(error)
    if all(case.id in skipped for _, case in items):
        if UNGRADED in skipped.values():
            raise ConfigError(f"No case is left to report on. {UNGRADED}")
        raise RunNotFoundError(f"None of these cases can be rehearsed any more. {next(iter(skipped.values()))}")
    # A run that went halfway through is left out for every variant, so that all are judged on the same cases.
    reports = [summarise(name, [each for each in trials[name] if each.case not in skipped]) for name in named]
    return Report(variants=tuple(reports), skipped=skipped)


async def _items(client: Client, cases: list[Case], repeats: int) -> list[tuple[Item, Case]]:
    """Past runs are looked at now, so that a wrong id costs no model call."""
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise ConfigError("Give a list of one or more `Case`s. For a file, pass read_cases(path).")
    items = []
    for case in cases:
        if past := _past_run(case):
            try:
                await Past(reader_of(client)).moment(await rehearsing.outline(client, past), case.step)
            except RunNotFoundError:
                if case.run_uid is None:
                    raise
        ids = [case.id, *(f"{case.id} (repeat {number})" for number in range(2, repeats + 1))]
        items += [(Item(id=id, input=past or case.input, context=case.context), case) for id in ids]
    return items


def _past_run(case: Case) -> PastRun | None:
    if case.run is None:
        return None
    step = count(case.step, "A fork's step")
    return PastRun(run=check_existing_id(case.run), step=step, message_id=case.message_id, uid=case.run_uid)


def _result(row: dict[str, Any]) -> AgentResult[Any]:
    return AgentResult[Any].model_validate(row | {"run_id": row.get("fork_id", row["run_id"])})


async def _trial(client: Client, case: Case, result: AgentResult[Any], judge: Judge) -> Trial:
    why, comparison = await judge.fault(case, result), None
    if past := _past_run(case):
        comparison = await comparing.compare(client, past, result, partial(judge.verdict, case))
    fields = {
        name: getattr(result, name) for name in ("run_id", "ending", "scores", "usage", "duration_ms", "cut_short")
    }
    return Trial(case=case.id, passed=not why, why=why or "", answer=result.parsed, comparison=comparison, **fields)
