PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint bench bench-more bytecode

demo: .venv/installed bytecode
	$(BIN)/cotan demo

test: .venv/installed-test bytecode
	$(BIN)/python -m pytest -q -n auto --dist worksteal

test-all: .venv/installed-test bytecode
	$(BIN)/python -m pytest -q -n auto --dist worksteal -m ""

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-test bytecode
	$(BIN)/python bench/compare.py $(ARGS)

bench-more: .venv/installed-test bytecode
	$(BIN)/python bench/compare.py --suite more_workloads compiled $(ARGS)

# An installed wheel has its bytecode compiled; this gives the checkout the same start-up time.
bytecode: $(BIN)/python
	@$(BIN)/python -m compileall -q cotan

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	@touch $@
