"""`endstop eval`: how well an agent does on a file of cases."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from endstop.agent.config import AgentConfig
from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display import comparison
from endstop.cli.display.output import note, print_json, stdout_reserved
from endstop.cli.display.waiting import WaitingNotes
from endstop.cli.loading import load_agent
from endstop.cli.status import Status
from endstop.exceptions import ConfigError

if TYPE_CHECKING:
    from endstop.batch import Receipt
    from endstop.evals import Report


async def eval_(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help="FILE_OR_MODULE[:NAME]. It is served from here.")],
    cases: Annotated[Path, typer.Argument(metavar="CASES", help="JSON Lines or CSV: input or run, and expected.")],
    model: Annotated[
        list[str] | None, typer.Option("--model", "-m", metavar="MODEL", help="In place of its own. Repeatable.")
    ] = None,
    variant: Annotated[
        list[str] | None, typer.Option(metavar="FILE[:NAME]", help="Another config to compare. Repeatable.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, metavar="N", help="Runs of each case.")] = 1,
    min_pass: Annotated[
        float | None, typer.Option(min=0, max=1, metavar="SHARE", help="By default 1, or 0 with --baseline.")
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
    as_json: options.Json = False,
) -> Status:
    """Run an agent on cases with known answers, over several models or variants, and print how each did."""
    from endstop.evals import evaluate, read_cases

    with stdout_reserved():
        read, earlier = read_cases(cases, encoding=encoding), _baseline(baseline) if baseline else None
        variants = _variants([agent, *(variant or ())], model or [])
        if all(case.expected is None for case in read) and not any(each.grader for each in variants.values()):
            note("No case has an expected answer and the agent has no grader, so every run that succeeds passes.")
        chosen: dict[str, Any] = {"repeats": repeats, "min_score": min_score, "out": out, "concurrency": concurrency}
        report = await evaluate(await connect(), variants, read, on_progress=_Progress().show, **chosen)
    changes = report.changes(earlier)
    if as_json:
        print_json(dict(report) | {"changes": changes})
    else:
        comparison.print_report(report, changes)
    least = (0 if earlier else 1) if min_pass is None else min_pass
    is_worse = earlier and any(change.after < change.before for change in changes)
    return Status.FAILED if is_worse or any(each.pass_rate < least for each in report.variants) else Status.OK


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
        self._waiting.show(receipt.waiting)
        done = receipt.total - receipt.unfinished
        if (fifths := done * 5 // receipt.total) > self._fifths.get(name, 0):
            self._fifths[name] = fifths
            waiting = f", {len(receipt.waiting):,} waiting" if receipt.waiting else ""
            note(f"{name}: {done:,}/{receipt.total:,}{waiting}", "dim")
