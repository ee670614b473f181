# Each target works alone on a fresh clone: it makes .venv, installs with pip and builds csrc.
PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py CMakeLists.txt $(shell find csrc geoattack/kernels/rows -name '*.py' -o -name '*.h' -o -name '*.cpp')

.PHONY: demo test lint bench performance gpu

demo: .venv/built
	$(BIN)/python -m geoattack demo

test: .venv/peers
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -q

lint: .venv/peers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/peers
	$(BIN)/python -m pytest bench -q $(OPTIONS)

# Writes docs/performance.md and its chart from bench/results, which `make bench OPTIONS=--record` updates.
performance: .venv/peers
	$(BIN)/python -m bench.page

# Runs in the environment of $(PYTHON) as it is, with no network and no build.
gpu:
	$(PYTHON) scripts/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/peers: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	$(BIN)/python -m pip install --no-deps torchattacks
	touch .venv/built $@
