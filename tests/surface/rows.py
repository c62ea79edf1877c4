"""The rows of a batch's results. No model describes them, so one is written and read back."""

import asyncio
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from endstop import AgentResult
from endstop.batch import run_batch


class _EndedRuns:
    """Stands in for a client and Temporal's own, and for the handle of a run that has ended."""

    task_queue = "endstop"
    _reader = SimpleNamespace(database=None)

    @property
    def temporal(self):
        return self

    async def start(self, agent, input, *, id, **options):
        return self.get(id)

    def get(self, id):
        self.id = id
        return self

    async def result(self):
        return AgentResult(run_id=self.id, parsed="Done.")


def describe():
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "results.jsonl"
        asyncio.run(run_batch(_EndedRuns(), "desk", ["Go."], out=out))
        row = json.loads(out.read_text())
    yield from ((f"batch row.{key}", {"kind": type(value).__name__}) for key, value in row.items())
