"""Files: large ones on a worker, costly and stalled ones on the API's server, and a store that hangs or is slow.

Each situation has a Temporal server of its own. The exit status is 1 if any target is missed.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.files import sending, stores, uploads
from benchmarks.files.targets import Finding
from benchmarks.support.report import machine, table
from benchmarks.support.rig import launch, open_rig
from tests.support import release

SITUATIONS = {
    "costly": uploads.costly_files,
    "stalling": uploads.stalling,
    "hung-folder": stores.hung_folder,
    "slow-bucket": stores.slow_bucket,
}
NAMES = ["sending", *SITUATIONS]


async def main(options: argparse.Namespace) -> int:
    parts = [await machine()]
    findings: list[Finding] = []
    with tempfile.TemporaryDirectory() as folder:
        installed = release.install("0.2.0", Path(folder)) if options.release else None
        for name in options.only:
            async with open_rig() as rig:
                if installed:  # Without the second, the working folder would come first.
                    rig.env |= {"PYTHONPATH": f"{installed}:.", "PYTHONSAFEPATH": "1"}
                if name == "sending":
                    parts.append(await sending.sending(rig))
                else:
                    findings += await SITUATIONS[name](rig)
    if findings:
        rows = [(each.what, each.found, each.target, "" if each.is_met else "MISS") for each in findings]
        parts.append(table(("what", "found", "must be", ""), rows))
    print(*parts, sep="\n\n")
    return int(not all(each.is_met for each in findings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.files", description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--release", action="store_true", help="use the workers and the server of release 0.2.0")
    launch(main(parser.parse_args()))
