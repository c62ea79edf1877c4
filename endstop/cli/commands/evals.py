"""`endstop eval`: how well an agent does on a file of cases, or on real traffic."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from endstop.agent.config import AgentConfig
from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display import comparison
from endstop.cli.display.lines import plural
from endstop.cli.display.output import note, print_json, stdout_reserved
from endstop.cli.display.waiting import WaitingNotes
from endstop.cli.loading import load_agent
from endstop.cli.status import Status
from endstop.exceptions import ConfigError
from endstop.records.data import digest

if TYPE_CHECKING:
    from endstop.batch import Receipt
    from endstop.client import Client
    from endstop.evals import Case, Report

TRAFFIC = "Real traffic, in place of CASES"


def _picks(metavar: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=TRAFFIC, **more)


async def eval_(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="FILE_OR_MODULE[:NAME]. It is served from here.")],
    cases: Annotated[
        Path | None, typer.Argument(metavar="CASES", help="JSON Lines or CSV: input or run, and expected.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option("--model", "-m", metavar="MODEL", help="In place of its own. Repeatable.")
    ] = None,
    variant: Annotated[
        list[str] | None, typer.Option(metavar="FILE[:NAME]", help="Another config to compare. Repeatable.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each case.")] = 1,
    min_pass: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="By default 1. With --baseline or real traffic, 0."),
    ] = None,
    min_score: Annotated[float, typer.Option(metavar="SCORE", help="What each of a grader's scores must reach.")] = 0.5,
    baseline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier --json report. Fail if a case has got worse.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FOLDER", help="Keep the results here, and resume from them.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, metavar="N", help="Runs at work at once.")] = 20,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of CASES, if it isn't UTF-8.")] = None,
    since: Annotated[str | None, _picks("TIME", "Runs and turns that ended since: 2h, 30d or 2026-12-01.")] = None,
    until: Annotated[str | None, _picks("TIME", "Those that ended before this.")] = None,
    label: Annotated[list[str] | None, _picks("NAME=VALUE", "Those with this label. Repeatable.")] = None,
    of_agent: Annotated[str | None, _picks("NAME", "Those of this agent. By default, AGENT's name.", "--agent")] = None,
    limit: Annotated[int | None, _picks("N", "The latest so many. By default 100.", min=1)] = None,
    save_cases: Annotated[Path | None, _picks("FILE", "Save the picked cases, to give them as CASES later.")] = None,
    as_json: options.Json = False,
) -> Status:
    """Run an agent on cases or rehearse it on real traffic, over several models or variants, and print how each did."""
    from endstop.evals import evaluate, read_cases
    from endstop.evals.folders import results_folder
    from endstop.evals.judging import UNGRADED

    flags = [of_agent, label, since, until, limit]
    is_picked = any(each is not None for each in flags)
    if cases and (is_picked or save_cases):
        raise ConfigError("Give either CASES or the flags that pick real traffic, not both.")
    if not (cases or is_picked):
        raise ConfigError("Missing argument 'CASES'. Give a file, or pick real traffic, as with --since 7d.")
    with stdout_reserved(), results_folder(out, "--out") as folder:
        read, earlier = read_cases(cases, encoding=encoding) if cases else [], _baseline(baseline) if baseline else None
        variants = _variants([agent, *(variant or ())], model or [])
        name = next(iter(variants.values())).name if of_agent is None else of_agent
        wanted = options.filters(name, label, since, until) | options.given(limit=limit)
        client = await connect()
        if is_picked:
            read = await _picked(client, wanted, folder / f"cases-{digest([name, flags])}.jsonl", save_cases)
        is_traffic = all(case.run_uid is not None for case in read)
        is_judged = any(case.expected is not None for case in read) or any(each.grader for each in variants.values())
        if not (is_judged or is_traffic):
            note("No case has an expected answer and the agent has no grader, so every run that succeeds passes.")
        chosen: dict[str, Any] = {"repeats": repeats, "min_score": min_score, "concurrency": concurrency}
        report = await evaluate(client, variants, read, out=folder, on_progress=_Progress().show, **chosen)
    changes = report.changes(earlier)
    if as_json:
        print_json(dict(report) | {"changes": changes})
    else:
        comparison.print_report(report, changes)
    if UNGRADED in report.skipped.values():  # Those cases may be the very ones that would have failed.
        return Status.FAILED
    # Some of any real traffic fails, so there the originals stand in for a baseline.
    least = (0 if earlier or is_traffic else 1) if min_pass is None else min_pass
    if earlier:
        is_worse = any(change.after < change.before for change in changes)
    else:
        is_worse = is_traffic and any(each.comparisons and each.comparisons.worse for each in report.variants)
    return Status.FAILED if is_worse or any(each.pass_rate < least for each in report.variants) else Status.OK


async def _picked(client: "Client", wanted: dict[str, Any], kept: Path, saved: Path | None) -> list["Case"]:
    """An eval that resumes must have the same cases, though more traffic has come. So they are `kept` with its rows."""
    from endstop.evals import cases_from_runs, read_cases, write_cases

    if kept.exists():
        cases = read_cases(kept)
        note(f"Going on with the {plural(len(cases), 'case')} picked before. To pick anew, give another --out.", "dim")
    elif cases := await cases_from_runs(client, **wanted):
        turns = sum(case.message_id is not None for case in cases)
        note(f"Picked {plural(len(cases) - turns, 'run')} and {plural(turns, 'turn')}.", "dim")
    else:
        raise ConfigError(f"No ended run or turn of agent {wanted['agent']!r} matches. See `endstop list`.")
    if saved and saved.exists() and read_cases(saved) != cases:
        raise ConfigError(f"{saved} is there already, with other cases. Give it as CASES, or name another file.")
    for file in (saved, kept):
        if file and not file.exists():
            write_cases(cases, file)
    return cases


def _variants(references: list[str], models: list[str]) -> dict[str, AgentConfig[Any]]:
    configs = {reference: load_agent(reference) for reference in references}
    if not models:
        return configs
    return {
        f"{reference} {model}" if len(configs) > 1 else model: config.with_(model=model)
        for reference, config in configs.items()
        for model in models
    }


def _baseline(path: Path) -> "Report":
    from endstop.batch.text import decode
    from endstop.evals import Report

    try:
        if (report := Report.model_validate_json(decode(path.read_bytes(), None))).variants:
            return report
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from None
    except ValueError:
        pass
    raise ConfigError(f"{path} isn't a report. Make one with: endstop eval ... --json > FILE")


class _Progress:
    """A line for each fifth of a variant's runs."""

    def __init__(self) -> None:
        self._fifths: dict[str, int] = {}
        self._waiting = WaitingNotes()

    def show(self, name: str, receipt: "Receipt") -> None:
        self._waiting.show(receipt)
        done = receipt.total - receipt.unfinished
        if (fifths := done * 5 // receipt.total) > self._fifths.get(name, 0):
            self._fifths[name] = fifths
            waiting = f", {len(receipt.waiting):,} waiting" if receipt.waiting else ""
            note(f"{name}: {done:,}/{receipt.total:,}{waiting}", "dim")
