"""An example picks its model as it is imported, so it is imported only once the keys are out of sight."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def examples():
    return Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(isolated, examples, monkeypatch):
    """`example(name)` imports one."""
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr("shop.script.THINKING_SECONDS", 0)
    return importlib.import_module


@pytest.fixture
def refund_desk(example):
    return example("refund_desk")
