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


async def main(options: argparse.Namespace) -> int:
    waiting = [name for name in options.only if SITUATIONS[name].waits]
    with tempfile.TemporaryDirectory() as folder:
        installed = release.install("0.1.0", Path(folder)) if options.release else None
        found = {name: await play(name, installed) for name in options.only if name not in waiting}
        together = (play(name, installed, STAGGER * number) for number, name in enumerate(reversed(waiting)))
        found |= dict(zip(reversed(waiting), await asyncio.gather(*together), strict=True))
    rows = [(SITUATIONS[name].title, found[name].text, "" if found[name].is_sound else "LOSS") for name in options.only]
    print(f"{table(('situation', 'what happened', ''), rows)}\n\nOn {await machine()}.")
    return int(not all(finding.is_sound for finding in found.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.pressure", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=SITUATIONS, default=list(SITUATIONS))
    parser.add_argument("--release", action="store_true", help="use the first release's worker")
    launch(main(parser.parse_args()))
