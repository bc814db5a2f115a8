PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.installed-$(EXTRAS)

.PHONY: demo test test-fast test-oldest test-newest test-operators test-thunder test-install lint bench

demo: $(READY)
	$(BIN)/python -m thunder_contracts.examples.train_gpt

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(SELECT)

test-fast:
	$(MAKE) test SELECT="-m 'not slow and not gpu'"

test-oldest test-newest: test-%:
	$(MAKE) test VENV=.venv-$* CONSTRAINTS=requirements-$*.txt SELECT="-m versions"

test-operators: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tests/operator_sweep.py $(SELECT)

test-thunder: $(READY)
	$(BIN)/python tests/upstream/run.py -n 2

test-install:
	PYTHON=$(PYTHON) tests/install.sh

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint $(CONSTRAINTS) --editable ".[$(EXTRAS)]"
	touch $@
