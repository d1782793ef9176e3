# Each target installs what it needs into .venv. The machine needs Python 3.11+ and a C compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-full check-triton lint bench dev

demo: $(VENV)/.core
	$(BIN)/python examples/demo.py

test: dev
	$(PYTEST) -m "not slow" $(TESTS)

test-slow: dev
	$(PYTEST) -m slow $(TESTS)

test-full: dev
	$(PYTEST) --full $(TESTS)

check-triton: dev
	$(BIN)/python -m scripts.check_triton mm_square attention_causal --series oldest newest \
		--targets cuda:sm_90 rocm:gfx942

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: dev
	$(BIN)/python -m benchmarks $(ROWS)

dev: $(VENV)/.dev

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"Einsmith needs Python 3.11 or later; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -e '.[dev]'
	@touch $@ $(VENV)/.core
