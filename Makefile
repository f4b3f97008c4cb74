PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLAIMS := digits fashion skim pruning sst2 gpt2

.PHONY: run test test-speedups test-gpu test-oldest test-install lint bench $(CLAIMS)

# Extra arguments for the command, e.g. make run ARGS="trainer.epochs=5"
ARGS ?=

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	@touch $@

$(VENV)/.extra-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	@touch $@ $(VENV)/.core

run: $(VENV)/.core
	$(BIN)/distill $(ARGS)

test: $(VENV)/.extra-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -q $(ARGS)

test-speedups: $(VENV)/.extra-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -q --speedups tests/graph tests/merged $(ARGS)

# Installs nothing. A test that needs a missing package is skipped, and listed.
test-gpu:
	$(if $(wildcard $(VENV)/.extra-test),$(BIN)/python,$(PYTHON)) -m pytest -m gpu -q -rs $(ARGS)

$(VENV)-oldest/.ready:
	$(PYTHON) -m venv $(VENV)-oldest
	$(VENV)-oldest/bin/python -m pip install --quiet 'torch==2.11.*' numpy PyYAML safetensors tqdm xxhash matplotlib hypothesis pytest pytest-xdist
	@touch $@

test-oldest: $(VENV)-oldest/.ready
	$(VENV)-oldest/bin/python -m pytest -n auto --maxprocesses 4 -q tests/graph tests/merged tests/losses tests/matching

test-install: $(VENV)/.core
	bash tests/install.sh $(BIN)/python $(ARGS)

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.extra-bench
	$(BIN)/python -m experiments.benchmarks $(ARGS)

sst2 gpt2: $(VENV)/.extra-text
$(CLAIMS): $(VENV)/.core
	$(BIN)/python -m experiments.$@.compare $(ARGS)
