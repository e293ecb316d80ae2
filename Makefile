PYTHON ?= python3
OUT ?= results
# A command to run the GPU tests under, such as `srun --gpus 1` or `compute-sanitizer`.
GPU_LAUNCHER ?=
GPU_TESTS ?= gpu
BIN := .venv/bin
OLDEST := .venv-oldest/bin
NEWEST := .venv-newest/bin
CPP_SOURCES := $(wildcard csrc/*.* csrc/*/*.*)
SOURCES := pyproject.toml requirements.txt setup.py CMakeLists.txt $(CPP_SOURCES)
PARALLEL := -n auto --maxprocesses 8 --dist worksteal
SANITIZED := build/sanitized

.PHONY: demo test lint test-oldest test-newest test-public test-gpu test-install test-sanitized bench gpu-check

demo: .venv/installed
	$(BIN)/statm demo

test: .venv/installed
	$(BIN)/pytest $(PARALLEL)

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(CPP_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Every dependency at its lower bound. Triton's interpreter is slow, so only `make test` runs it.
test-oldest: .venv/installed .venv-oldest/installed
	$(OLDEST)/pytest $(PARALLEL) -m "not triton" tests/kernels tests/models

# The newest release of everything, beyond the caps too. It warns of trouble ahead, so CI does not run it.
test-newest: .venv/installed
	$(PYTHON) -m venv --clear .venv-newest
	grep -o '^[a-z][^=]*' requirements.txt | grep -vx triton | xargs $(NEWEST)/pip install
	$(NEWEST)/pip list
	$(NEWEST)/pytest $(PARALLEL)

# The kernels as they run on a torch or Triton that is newer than the tested ones: with no private name of either.
test-public: .venv/installed
	STATM_PUBLIC_API_ONLY=1 $(BIN)/pytest $(PARALLEL) -m "not triton" tests/kernels

test-gpu: .venv/installed
	$(GPU_LAUNCHER) $(BIN)/pytest $(PARALLEL) -m "$(GPU_TESTS)"

test-install: .venv/installed .venv-oldest/installed
	$(BIN)/pytest -m install tests/test_install.py

# The C++ under AddressSanitizer and UBSan. Python is not linked with their run-time, nor with the C++ one.
test-sanitized: .venv/installed
	rm -rf $(SANITIZED)
	CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" $(BIN)/python -m build --outdir $(SANITIZED)
	$(BIN)/pip install --no-deps --target $(SANITIZED) $(SANITIZED)/*.whl
	cp -r tests pyproject.toml $(SANITIZED)
	cd $(SANITIZED) && LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(abspath $(BIN))/pytest $(PARALLEL) --capture sys tests/kernels/test_cpp*.py

bench: .venv/installed
	$(BIN)/python -m bench --out "$(OUT)"

# Installs nothing, so that it runs offline: it uses .venv if there is one, and otherwise the packages of $(PYTHON).
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_check --out "$(OUT)"

.venv/installed: $(SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.txt
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --no-build-isolation --editable ".[dev]"
	touch $@

.venv-oldest/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv-oldest
	sed -n 's/^    "\([a-z0-9-]*\)>=\([0-9.]*\)[^;"]*\(;[^"]*\)\{0,1\}",$$/\1==\2\3/p' pyproject.toml > .venv-oldest/requirements.txt
	grep -E '^(hypothesis|pytest)' requirements.txt >> .venv-oldest/requirements.txt
	$(OLDEST)/pip install --requirement .venv-oldest/requirements.txt
	touch $@
