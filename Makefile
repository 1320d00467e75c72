# Every target but those for a GPU sets up .venv first if it has to. Choose its Python with: make PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: install demo test test-slow test-all lint format chaos bench constraints gpu-check gpu-wheels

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

# What gpu-check imports besides torch, with all that these need. Only evaluating needs the second list, which is large.
GPU_WHEELS := absl-py annotated-types attrs cyclopts docstring-parser filelock fsspec iniconfig markdown-it-py mdurl \
	numpy nvidia-ml-py packaging pluggy psutil pydantic pydantic-core pygments pytest rich rich-rst ruamel.yaml scipy \
	typing-extensions typing-inspection xxhash
SCORING_WHEELS := contourpy cycler fonttools kiwisolver lightning-utilities matplotlib pillow pyarrow pyparsing \
	python-dateutil six torchmetrics
# pip takes a platform's tag literally, so every glibc from 2.17 to 2.28 is named.
GLIBCS := 2014 $(addprefix _2_,17 18 19 20 21 22 23 24 25 26 27 28)

# For another machine: make gpu-wheels FOR_PYTHON=3.12 FOR_MACHINE=x86_64 WITHOUT='numpy scipy' SCORING=yes
gpu-wheels:
	rm -rf .gpu
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt --dest .gpu/partial \
		$(if $(FOR_PYTHON),--python-version $(FOR_PYTHON)) \
		$(if $(FOR_MACHINE),$(foreach glibc,$(GLIBCS),--platform manylinux$(glibc)_$(FOR_MACHINE))) \
		$(filter-out $(WITHOUT),$(GPU_WHEELS) $(if $(SCORING),$(SCORING_WHEELS)))
	mv .gpu/partial .gpu/wheels
	@du -sh .gpu/wheels

# It uses the torch of $(PYTHON), and installs nothing there.
gpu-check:
	@$(PYTHON) -c 'import importlib.util as u, sys; sys.exit(not (sys.version_info >= (3, 11) and u.find_spec("torch")) and "gpu-check needs Python 3.11 or newer with torch: make gpu-check PYTHON=path/to/python")'
	@test -d .gpu/wheels || $(MAKE) --no-print-directory gpu-wheels SCORING=yes
	rm -rf .gpu/site
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile --target .gpu/site .gpu/wheels/*.whl
	PYTHONPATH=.gpu/site$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu $(ARGS)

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
