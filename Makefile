PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint demo test-live bench bench-long chaos

# Much of a test's time is spent waiting on a server or a timer, hence more processes than a small machine has cores.
test: lint
	$(BIN)/pytest -q -n 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

demo: .venv/installed
	$(BIN)/python examples/demo.py

test-live: .venv/installed
	$(BIN)/pytest -q -rs tests/live.py

bench: .venv/installed
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.footprint

bench-long: .venv/installed
	$(BIN)/python -m benchmarks.long_run

chaos: .venv/installed
	$(BIN)/python -m benchmarks.chaos

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
