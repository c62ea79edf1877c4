"""The `endstop` command. A command imports Temporal only when it runs, so that `--help` is quick."""

import io
import sys
from collections.abc import Sequence


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status."""
    from endstop.cli.app import app

    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what this terminal can't encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(args, prog_name="endstop")
