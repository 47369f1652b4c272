# Each target installs what it needs into $(VENV). ALSO adds requirements, such as a version of JAX.
PYTHON ?= python3
VENV ?= .venv
ALSO ?=
FROM ?= wheel git
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile
# The tests that lean most on JAX's internals and on XLA's habits, which differ between versions.
VERSION_TESTS := tests/ir tests/api/test_jit.py tests/disk/test_array.py tests/disk/test_fused.py \
	tests/engine/test_control_flow.py tests/engine/test_rounding.py tests/engine/test_references.py \
	tests/bounded/test_sizes.py tests/named/test_composition.py tests/scaled/test_derivatives.py

.PHONY: demo test test-all test-versions test-lowest lint docs bench wheel-test clean

demo: $(VENV)/has-base
	$(BIN)/outsize demo

test: $(VENV)/has-test
	$(PYTEST) -m 'not slow' $(PYTEST_ARGS)

test-all: $(VENV)/has-test
	$(PYTEST) $(PYTEST_ARGS)

test-versions: $(VENV)/has-test
	$(PYTEST) -m 'not slow' $(VERSION_TESTS) $(PYTEST_ARGS)

test-lowest: $(VENV)/has-lowest
	$(PYTEST) -m 'not slow' $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-lint
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

wheel-test: | $(BIN)/uv
	for from in $(FROM); do tests/try_wheel.sh $(BIN) $$from || exit; done

clean:
	rm -rf $(VENV) site

$(BIN)/uv:
	$(PYTHON) -c 'import sys; sys.exit("Outsize needs Python 3.11 or later: set PYTHON." * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

# Each `name>=version` that the tests need, as `name==version`.
$(VENV)/has-lowest: pyproject.toml | $(BIN)/uv
	sed -n '/^dependencies/,/^examples/p' pyproject.toml | grep -v ^examples | grep -oE '[^"]+>=[0-9.]+' \
		| sed -E 's/(\[.*\])?>=/==/' > $(VENV)/lowest.txt
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[test]' --constraint $(VENV)/lowest.txt
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.$(if $(filter base,$*),,[$*])' $(ALSO)
	touch $@
