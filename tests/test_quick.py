"""The rule that chooses the tests of `make quick`, tried on a suite of its own."""

import subprocess
import sys

import pytest

from tests.support.process import ROOT

SUITE = """
import asyncio, subprocess, pytest

@pytest.fixture
def endstop_server(): subprocess.run(["true"])
@pytest.fixture
def client(endstop_server): pass
@pytest.fixture
def unknown(): subprocess.run(["true"])

async def start(): await (await asyncio.create_subprocess_exec("true")).wait()

def test_by_a_fixture(client): pass
@pytest.mark.slow
def test_marked(): subprocess.run(["true"])
def test_unmarked(): asyncio.run(start())
def test_by_an_unknown_fixture(unknown): pass
def test_plain(): pass
"""


@pytest.mark.slow
def test_slow_tests_are_left_out_and_an_unmarked_one_that_starts_a_process_fails(tmp_path, monkeypatch):
    (tmp_path / "test_suite.py").write_text(SUITE)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.quick", "-m", "not slow", "-rA"]

    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    outcomes = {line.split("::")[1].split()[0]: line.split()[0] for line in output.splitlines() if ".py::" in line}
    assert outcomes == {"test_plain": "PASSED", "test_unmarked": "FAILED", "test_by_an_unknown_fixture": "ERROR"}
    assert "mark it `@pytest.mark.slow`" in output
