PYTHON ?= python3
BIN := .venv/bin
# uv is several times faster, but only pip knows of a mirror in pip's own settings.
install = $(BIN)/uv pip install -q -p $(BIN)/python -c constraints.txt -e $(1) || $(BIN)/pip install -q -c constraints.txt -e $(1)

# The tests start hundreds of processes, and uv leaves it to the first of them to compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick quick-tests browser warm lint reference demo test-live bench bench-long bench-pressure bench-rate-limit chaos

# Much of a test's time is spent waiting on a server or a timer, hence more processes than a small machine has cores.
test:
	$(MAKE) -j3 lint browser warm
	$(BIN)/pytest -q -n 6 --dist worksteal

# Lint, and the tests that start no process. tests/support/quick.py has the rule.
quick:
	$(MAKE) -j2 lint quick-tests

quick-tests: .venv/with-dev-tools
	$(BIN)/pytest -q -n auto --maxprocesses 6 --dist worksteal -m "not slow" --hypothesis-profile quick

# Where it can't be installed, the console's tests skip. The tests install Valkey and PostgreSQL themselves.
browser:
	-command -v chromium || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq --no-install-recommends chromium; } >/dev/null

# While mypy has one core, the other compiles what the tests import. Else each of pytest's processes would do that.
warm: .venv/with-dev-tools
	-$(BIN)/pytest -q --collect-only >/dev/null
	-$(BIN)/python -c "import asyncio, endstop.server; asyncio.run(endstop.server.find_binary())"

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
	@$(BIN)/python -m tests.live

bench: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.paced
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.chat
	$(BIN)/python -m benchmarks.footprint
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.conversations
	$(BIN)/python -m benchmarks.streams
	$(BIN)/python -m benchmarks.tenants
	$(BIN)/python -m benchmarks.ledger
	$(BIN)/python -m benchmarks.quotas
	$(BIN)/python -m benchmarks.inboxes
	$(BIN)/python -m benchmarks.archive
	$(BIN)/python -m benchmarks.recording
	$(BIN)/python -m benchmarks.tool_search
	$(BIN)/python -m benchmarks.bill
	$(BIN)/python -m benchmarks.real_conversations

bench-long: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.long_run

bench-pressure: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.pressure

bench-rate-limit: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.rate_limit

chaos: .venv/with-dev-tools
	$(BIN)/python -m benchmarks.chaos

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt uv

# The demo needs none of the test tools, which are slow to install.
.venv/with-endstop: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,".[serve]")
	touch $@

.venv/with-dev-tools: pyproject.toml constraints.txt | $(BIN)/uv
	$(call install,".[dev]")
	touch $@ .venv/with-endstop
