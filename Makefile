PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint reference demo test-live bench bench-long bench-pressure chaos

# Much of a test's time is spent waiting on a server or a timer, hence more processes than a small machine has cores.
test: lint
	$(BIN)/pytest -q -n 6 --dist worksteal

lint: .venv/with-dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

reference: .venv/with-dev-tools
	$(BIN)/python -m tests.surface.reference

demo: .venv/with-endstop
	$(BIN)/python examples/demo.py

test-live: .venv/with-dev-tools
	$(BIN)/pytest -q -rs tests/live.py

bench: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.paced
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.conversations
	$(BIN)/python -m benchmarks.streams
	$(BIN)/python -m benchmarks.tenants

bench-long: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.long_run

bench-pressure: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.pressure

chaos: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.chaos

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# The demo needs none of the test tools, which are slow to install.
.venv/with-endstop: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[serve]"
	touch $@

.venv/with-dev-tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/with-endstop
