# Each target installs what it needs into $(VENV). To use another interpreter:
#     make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
NATIVE := CMakeLists.txt $(wildcard native/*)
# Each extra installs the package again, and finds its kernels already compiled here.
export SKBUILD_BUILD_DIR := $(abspath build/kernels)

.PHONY: demo test test-all test-sanitized test-oldest test-steering test-new-rules lint bench accuracy device-check examples docs install-check

demo: $(VENV)/.has-demo
	$(BIN)/python examples/diabetes.py

# A covering set of each cross product. `test-all` runs them whole.
test: $(VENV)/.has-test
	$(PYTEST) -m "not whole" $(ARGS)

test-all: $(VENV)/.has-test
	$(PYTEST) $(ARGS)

# The kernels' own tests, on a build that checks every access and takes warnings as errors.
# Python itself is not built for that, so the checker is loaded first, and C++'s library with it.
test-sanitized: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/cmake -S . -B build/sanitized -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
		-DCMAKE_CXX_FLAGS="-O1 -g1 -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
	$(BIN)/cmake --build build/sanitized --parallel 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(PYTEST) tests/kernels --kernels=build/sanitized/native/_kernels.so

test-oldest:
	PYTHON=$(PYTHON) bash .ci/test-oldest

# What a new JAX is most likely to break: our primitives, under each transformation and platform.
test-steering: $(VENV)/.has-test
	$(PYTEST) -m "not whole" tests/stored tests/interop tests/distributions/test_methods.py \
		tests/test_jax_contract.py tests/test_devices.py tests/test_accelerators.py \
		tests/test_first_calls.py tests/test_native.py tests/test_package.py -k "not recipes" $(ARGS)

# JAX's next implementation of custom rules. A version that lacks a flag ignores it.
test-new-rules: $(VENV)/.has-test
	JAX_CUSTOM_VJP3=1 JAX_CUSTOM_JVP3=1 $(PYTEST) -m "not whole" tests/core tests/rules $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror native/*.h native/*.cpp
	ls native/*.cpp | xargs -P 2 -I {} $(BIN)/clang-tidy --quiet {} -- -std=c++17 -Wall -Wextra \
		-DTANGENTS_VECTORS=vectors16 -DTANGENTS_VECTOR_BYTES=16 \
		-isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

# These two settings pin OpenBLAS to an old kernel, which would slow the peers.
bench: $(VENV)/.has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.speed $(ARGS)

# For a GPU, add DEVICE=cuda12 or DEVICE=cuda13. For a TPU, add DEVICE=tpu.
device-check: $(VENV)/.has-test $(DEVICE:%=$(VENV)/.has-%)
	$(BIN)/python -m benchmarks.device_check $(ARGS)

accuracy: $(VENV)/.has-bench $(VENV)/.has-test
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m tests.adversarial.sweep

# Runs every notebook. ARGS=--inplace also saves their outputs.
examples: $(VENV)/.has-examples
	ls examples/*.ipynb | PATH="$(abspath $(BIN)):$$PATH" xargs -P 2 -n 1 jupyter execute --timeout 900 $(ARGS)

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

install-check:
	PYTHON=$(PYTHON) bash .ci/install-check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
