# Every target sets up .venv first if it has to. Choose its Python with: make PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: install demo test test-slow test-all lint format chaos bench constraints

install: .venv/dev-installed

demo: .venv/installed
	$(BIN)/keepbest demo

test: PART := -m "not slow"
test-slow: PART := -m slow
test-all: PART :=
test test-slow test-all: .venv/dev-installed
	$(BIN)/python -m compileall -q keepbest flows tasks  # The tests start hundreds of processes.
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --max-worker-restart 0 $(PART) $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev-installed
	$(BIN)/ruff check --fix --exit-zero --quiet .
	$(BIN)/ruff format .

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/dev-installed
	$(BIN)/python -m benchmarks.chaos $(ARGS)

# Pins what .venv holds now. Local build tags are dropped, so that a pin fits CPU and CUDA builds alike.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "keepbest needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	@touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	@touch .venv/installed $@
