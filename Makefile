PYTHON ?= python3
BIN := .venv/bin
# uv, because it is much quicker than pip on vLLM's dependencies. Bytecode, because vLLM starts several processes.
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --quiet
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo test test-slow test-releases test-trl lint bench gpu-kit fuzz install

demo: .venv/.has-vllm
	$(BIN)/markertrace demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile

# The 216 seeded requests, a pretrained model, more topologies, the guides, the GPU kit, and the demo from a wheel and git.
test-slow: install
	$(BIN)/pytest -m slow --ignore tests/releases

# Traced servers on older releases, on both model runners. Makes an environment for each under .cache/.
test-releases: install
	$(BIN)/pytest -m slow tests/releases

# Two training steps of the recipe in examples/trl. TRL adds packages to .venv, and changes none.
test-trl: install
	$(INSTALL) trl==1.20.0
	$(BIN)/pytest -m slow tests/live/test_trl.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo imports.toml

bench: install
	$(BIN)/python -m benchmarks.tracer
	$(BIN)/python -m benchmarks.tracer_v1
	$(BIN)/python -m benchmarks.live
	$(BIN)/python -m benchmarks.analyzer
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.lookup
	$(BIN)/python -m benchmarks.sweep

# One folder to copy to a machine with a GPU. Installs nothing here.
gpu-kit:
	$(PYTHON) -m gpu_kit.build dist/gpu-kit

fuzz: install
	$(INSTALL) atheris
	$(BIN)/python -m tests.fuzz -max_total_time=$(or $(SECONDS_TO_FUZZ),120)

install: .venv/.has-dev

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "markertrace needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.has-vllm: pyproject.toml | $(BIN)/uv
	@echo "Installing vLLM and torch into .venv. The first time, this downloads several GB."
	$(INSTALL) --editable '.[vllm]'
	@touch $@

.venv/.has-dev: .venv/.has-vllm
	$(INSTALL) --editable '.[vllm,cuda13,dev]'
	@touch $@
