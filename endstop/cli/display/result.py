"""A run's result, as a command's output and exit status."""

from typing import Any

from endstop.cli.display.lines import answer, print_lines, sources
from endstop.cli.display.output import note, print_json, stderr, stdout, text
from endstop.cli.status import Status
from endstop.records.result import AgentResult


def print_result(result: AgentResult[Any], *, as_json: bool) -> Status:
    """The answer, or else the model's last text, goes to stdout. Remarks on it go to stderr."""
    if as_json:
        print_json(result)
    else:
        for message in result.undelivered:
            note(f"No model read this steering message: {message}")
        if result.cut_short and not result.error:
            agents = ", ".join(dict.fromkeys(each.agent for each in result.cut_short))
            note(f"Tool calls ran out for {agents}, so this may be incomplete. See `endstop retry --max-tool-calls`.")
        if result.scores:
            note(", ".join(f"{name} {score:g}" for name, score in result.scores.items()), "dim")
        if lines := list(answer(result)):
            stderr().print(text("\nThe model's last text:" if result.error else "", "dim"))
            print_lines(stdout(), lines)
        print_lines(stderr(), sources(result.citations))
    return status_of(result)


def status_of(result: AgentResult[Any]) -> Status:
    return Status.FAILED if result.error else Status.OK
