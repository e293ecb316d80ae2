PYTHON ?= python3
OUT ?= results
BIN := .venv/bin
OLDEST := .venv-oldest/bin
SOURCES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: demo test lint test-oldest bench gpu-check

demo: .venv/installed
	$(BIN)/statm demo

test: .venv/installed
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# The oldest torch and Triton that are supported. Its Triton interpreter does not run with current NumPy.
test-oldest: .venv/installed .venv-oldest/installed
	$(OLDEST)/pytest -n auto --maxprocesses 8 --dist worksteal -m "not triton" tests/kernels

bench: .venv/installed
	$(BIN)/python -m bench --out "$(OUT)"

# Installs nothing, so that it runs offline: it uses .venv if there is one, and otherwise the packages of $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_check --out "$(OUT)"

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@

.venv-oldest/installed:
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/pip install torch==2.11.0 triton==3.6.0 numpy hypothesis pytest pytest-xdist
	touch $@
