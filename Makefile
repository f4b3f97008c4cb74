PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLAIMS := digits fashion skim pruning sst2 gpt2

# For test-oldest and test-newest. The newest torch is whichever is the latest release.
OLDEST_PYTHON := 3.11
OLDEST_TORCH := 2.11
NEWEST_PYTHON := 3.15
VERSION_PACKAGES := numpy PyYAML safetensors tqdm xxhash matplotlib transformers hypothesis pytest pytest-xdist
VERSION_TESTS ?= tests/graph tests/merged tests/losses tests/matching

# For gpu-check: what a machine with the usual PyTorch stack lacks. All are pure Python.
WHEELS ?= build/wheels
WHEEL_PACKAGES := 'hydra-core>=1.3.2,<1.4' 'omegaconf>=2.3,<2.4' 'antlr4-python3-runtime==4.9.*' \
	torchdistill==1.1.5 liger-kernel
# For the targets that install nothing.
READY_PYTHON = $(if $(wildcard $(VENV)/.extra-test),$(BIN)/python,$(PYTHON))

.PHONY: gpu-check gpu-wheels
.PHONY: run test test-speedups test-gpu test-oldest test-newest test-install lint bench $(CLAIMS)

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
	$(READY_PYTHON) -m pytest -m gpu -q -rs $(ARGS)

# Installs nothing, needs no network, and ends in 8 minutes. ARGS="--device cpu" rehearses it.
gpu-check:
	$(READY_PYTHON) -m experiments.gpu_check $(if $(wildcard $(WHEELS)/*.whl),--wheels $(WHEELS)) $(ARGS)

# Run it where there is a network, and take the folder along.
gpu-wheels:
	$(READY_PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) $(WHEEL_PACKAGES)

$(VENV)-oldest/.ready: Makefile
	bash .ci/make-env $(OLDEST_PYTHON) $(@D) 'torch==$(OLDEST_TORCH).*' $(VERSION_PACKAGES)
	@touch $@

$(VENV)-newest/.ready: Makefile
	bash .ci/make-env $(NEWEST_PYTHON) $(@D) torch $(VERSION_PACKAGES)
	@touch $@

test-oldest test-newest: test-%: $(VENV)-%/.ready
	@$(<D)/bin/python -c 'import sys, torch; print("Python", sys.version.split()[0], "and torch", torch.__version__)'
	$(<D)/bin/python -m pytest -n auto --maxprocesses 4 -q $(VERSION_TESTS) $(ARGS)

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
