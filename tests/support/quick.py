"""The pytest plugin behind `make quick`, which leaves out every test that is marked `slow`.

A test is slow if it starts a process, and a Temporal server or a browser is one. Most get the mark from here, because
they use one of `SLOW_FIXTURES`. A test that starts a process by itself needs `@pytest.mark.slow`. It fails without
that mark, in the whole suite too, so the quick tests can't grow slow unnoticed. The mark is also on the few costly
tests that only show that another test can fail.
"""

import platform
import sys

import pytest
from hypothesis import settings

# The fixtures that start a process. Those that are built on them, such as `client`, needn't be named.
SLOW_FIXTURES = {"endstop_server", "installed_release", "browser", "launch", "postgres"}
# Python's audit events for the ways to start a process. Those of asyncio go through `subprocess`.
PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
# The process that checks files is started once and kept, by whichever test first sends one.
INSPECTOR = "files/inspection.py"

USUAL_EXAMPLES = 100
settings.register_profile("quick", max_examples=10)


def examples(count):
    """How many examples a property test runs: `count`, or a tenth of that under `make quick`."""
    return max(1, count * settings().max_examples // USUAL_EXAMPLES)


class ProcessGuard:
    """Fails a test that starts a process and isn't marked slow."""

    def __init__(self):
        self.is_quick = False
        self.started = []

    def audit(self, event, arguments):
        if self.is_quick and event in PROCESS_EVENTS and INSPECTOR not in repr(arguments[:2]):
            self.started.append(f"{event}{arguments[:2]!r:.200}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        self.is_quick = not item.get_closest_marker("slow")
        try:
            return (yield)
        finally:
            self.is_quick = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        if self.started:
            report.outcome = "failed"
            report.longrepr = f"This test starts a process, so mark it `@pytest.mark.slow`: {self.started[0]}"
            self.started.clear()
        return report


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: `make quick` leaves it out. Any test that starts a process is slow.")
    platform.platform()  # The providers' SDKs ask for this, and only the first call runs `uname`.
    config.pluginmanager.register(guard := ProcessGuard())
    sys.addaudithook(guard.audit)


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
