PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test quick lint golden bench

demo: $(READY)
	$(BIN)/npu-async demo

test: $(READY)
	$(BIN)/pytest -q

quick: $(READY)
	$(BIN)/pytest -q -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

golden: $(READY)
	$(BIN)/pytest -q tests/test_golden.py --update-golden

bench: $(READY)
	$(BIN)/python benchmarks/all_reduce.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0 --editable ".[dev]"
	touch $@
