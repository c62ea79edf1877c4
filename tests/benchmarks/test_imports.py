import importlib

import pytest

from benchmarks.support.process import ROOT


@pytest.mark.parametrize("name", sorted(path.parent.name for path in ROOT.glob("benchmarks/*/__main__.py")))
def test_a_benchmark_that_ci_does_not_run_still_loads(name):
    assert callable(importlib.import_module(f"benchmarks.{name}.__main__").main)
