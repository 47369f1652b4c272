# Each target installs what it needs into $(VENV). ALSO adds requirements, such as a version of JAX.
PYTHON ?= python3
VENV ?= .venv
ALSO ?=
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench wheel-test clean

demo: $(VENV)/has-base
	$(BIN)/outsize demo

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist loadfile $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-lint
	$(BIN)/mkdocs build --strict --quiet

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

wheel-test: | $(BIN)/python
	tests/try_wheel.sh $(BIN)/python

clean:
	rm -rf $(VENV) site

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit("Outsize needs Python 3.11 or later: set PYTHON." * (sys.version_info < (3, 11)) or 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(filter base,$*),,[$*])' $(ALSO)
	touch $@
