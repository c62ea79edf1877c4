import json
import subprocess
import sys

import pytest

from benchmarks.chaos.sabotage import OF_BOOKS, OF_CHATS, OF_RUNS, OF_TRIPS, SABOTAGES, dealt_to
from benchmarks.chaos.timeline import DRAIN, FREEZE, KILL, NO_DATABASE, RESTART
from benchmarks.support.process import ROOT

pytestmark = pytest.mark.slow

# Each sabotage is dealt two runs, one chat or one trip. One of the books gets a single run.
RUNS = f"--runs {2 * len(OF_RUNS) + len(OF_BOOKS)} --terminated 0 --tenants 0"
SABOTAGED = f"{RUNS} --chats {len(OF_CHATS)} --trips {len(OF_TRIPS)} --workers 1 --faults 0"


def chaos(folder, flags):
    """Its exit status and its receipt."""
    receipt = folder / "receipt.json"
    command = [sys.executable, "-m", "benchmarks.chaos", *flags.split(), "--json", str(receipt)]
    with subprocess.Popen(command, cwd=ROOT) as process:
        try:
            process.wait()
        finally:  # If the test times out, this lets the benchmark end its own processes.
            process.terminate()
    return process.returncode, json.loads(receipt.read_text())


def test_no_promise_is_broken_under_the_quick_faults(tmp_path):
    sizes = "--runs 12 --terminated 2 --tenants 1 --chats 2 --trips 3"
    status, receipt = chaos(tmp_path, f"{sizes} --at-once 16 --faults 4 --outage 4")

    assert receipt["violations"] == []
    assert status == 0
    assert receipt["counts"]["process faults"] == dict.fromkeys([KILL, DRAIN, FREEZE, RESTART, NO_DATABASE], 1)
    assert receipt["counts"]["requests"].keys() == {"messages", "responses", "chat"}
    assert receipt["counts"]["endings"]["success"] > 0
    assert receipt["counts"]["endings"]["quota_spent"] > 0
    assert receipt["counts"]["chats"]["ended"] == 2
    messages = receipt["counts"]["messages"]
    assert messages["read by the model"] == messages["accepted"] > messages["refused"] > 0
    assert receipt["counts"]["trips"]["ended"] == 3
    assert receipt["counts"]["asked of trips"].keys() >= {"undo", "retry", "fork"}
    assert receipt["counts"]["effects"]["undone"] > 0
    ledger, told = receipt["counts"]["ledger"], receipt["counts"]["notifications"]
    assert ledger["rows"] > ledger["exact"] > ledger["estimated"] > 0
    assert told.keys() >= {"answered 503", "reset", "left to time out", "asked", "ended"}
    assert receipt["counts"]["endings of the runs to terminate"]["terminated"] > 0
    assert receipt["counts"]["archive"]["turns"] > 0
    assert receipt["counts"]["families in the dump"].keys() == {"encrypted", "plain", "deleted"}


def test_each_check_catches_its_own_sabotage(tmp_path):
    names = list(SABOTAGES)

    status, receipt = chaos(tmp_path, f"{SABOTAGED} --sabotage {' '.join(names)}")

    caught = {check for check, run, _ in receipt["violations"] if run != "-" and dealt_to(run, names) == check}
    assert caught == set(names)
    assert status == 1
