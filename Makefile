PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: docs models test-install install quickstart test test-all lint format bench bench-gpu

install: $(VENV)/.core

quickstart: $(VENV)/.core
	$(BIN)/sapwood train configs/rl/first_run.yaml

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-all: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.dev
	$(BIN)/python scripts/reference.py

models: $(VENV)/.dev
	$(BIN)/python scripts/models.py

test-install:
	PYTHON=$(PYTHON) scripts/test-install

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

bench-gpu: $(VENV)/.bench
	$(BIN)/python benchmarks/gpu.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Sapwood needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Sapwood into $(VENV). The first time takes a few minutes."
	$(PIP_INSTALL) .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing Sapwood and its $* extra into $(VENV). The first time takes a few minutes."
	$(PIP_INSTALL) ".[$*]"
	@touch $@ $(VENV)/.core
