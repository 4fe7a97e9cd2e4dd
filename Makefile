PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
DURATION ?= 60
SEED ?= 1

.PHONY: run test lint soak bench guest test-systemd conformance clean

run: .venv/product
	@$(BIN)/python examples/tour.py

test: lint
	@tests/prepare.sh
	@# Hundreds of processes start, and Python may have been told to cache no bytecode itself.
	@$(BIN)/python -m compileall -q supervisor
	$(BIN)/pytest --numprocesses 4 --dist worksteal --quiet

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

soak: .venv/product
	@$(BIN)/python -m bench.soak --duration $(DURATION) --seed $(SEED)

bench: .venv/product
	@$(BIN)/python -m bench.calls

guest: .venv/dev
	@tests/guest/run.sh

test-systemd: .venv/dev
	@tests/systemd/run.sh

conformance: .venv/dev
	@tests/conformance/run.sh

clean:
	rm -rf .venv tests/published/node_modules

.venv/product: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/dev: .venv/product
	$(PIP) --editable '.[dev]'
	@touch $@
