"""Whether finished work is kept at a real pace, under load, and through outages and deploys.

Each situation has a server, a scripted provider and a worker of its own. The server is on Temporal's default settings
unless the situation says otherwise. Those that need the CPU take turns, and then those that mostly wait run side by
side. The exit status is 1 if any run failed, any reply was asked for twice, or any tool's result was lost.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks.pressure.situations import SITUATIONS, Finding, Stage
from benchmarks.support import paced_provider
from benchmarks.support.report import machine, progress, table
from benchmarks.support.rig import launch, open_rig
from endstop import EndstopError
from tests.support import release

# So that the rigs don't all start up at once.
STAGGER = 8


async def play(name: str, installed: Path | None, delay: float = 0) -> Finding:
    await asyncio.sleep(delay)
    situation = SITUATIONS[name]
    async with open_rig(settings=situation.settings) as rig:
        provider = await rig.spawn(paced_provider.__name__)
        rig.env |= provider.greeting
        if installed:  # Without the second, the working folder would come first.
            rig.env |= {"PYTHONPATH": f"{installed}:.", "PYTHONSAFEPATH": "1"}
        try:
            async with asyncio.timeout(900):
                finding = await situation.play(Stage(rig, provider))
        except TimeoutError:
            finding = Finding("no end in time", is_sound=False)
        except EndstopError as error:
            finding = Finding(f"the client raised {error!r:.80}", is_sound=False)
    progress(f"{situation.title}: {finding.text}")
    return finding


async def play_all(names: list[str], installed: Path | None) -> dict[str, Finding]:
    waiting = [name for name in reversed(names) if SITUATIONS[name].waits]
    found = {name: await play(name, installed) for name in names if name not in waiting}
    together = (play(name, installed, STAGGER * number) for number, name in enumerate(waiting))
    return found | dict(zip(waiting, await asyncio.gather(*together), strict=True))


async def main(options: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        installed = release.install("0.1.0", Path(folder)) if options.release else None
        trials = [await play_all(options.only, installed) for _ in range(options.repeats)]
    found = [(SITUATIONS[name].title, trial[name]) for name in options.only for trial in trials]
    rows = [(title, finding.text, "" if finding.is_sound else "LOSS") for title, finding in found]
    print(f"{table(('situation', 'what happened', ''), rows)}\n\nOn {await machine()}.")
    return int(not all(finding.is_sound for _, finding in found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.pressure", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=SITUATIONS, default=list(SITUATIONS))
    parser.add_argument("--release", action="store_true", help="use the first release's worker")
    parser.add_argument("--repeats", type=int, default=1)
    launch(main(parser.parse_args()))
