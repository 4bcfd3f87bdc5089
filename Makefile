PYTHON ?= python3
BIN := .venv/bin
TRAIN := $(BIN)/npu-async run --nproc 4
READY := .venv/.ready

.PHONY: demo test quick lint golden bench

demo: $(READY)
	$(BIN)/npu-async demo
	@echo; echo "A torch_npu script, unmodified: first with no fault, then with one."
	$(TRAIN) docs/examples/train.py > .venv/healthy.txt && cat .venv/healthy.txt
	$(TRAIN) --fault uce:rank=1,step=3,target=param docs/examples/train.py > .venv/recovered.txt
	cat .venv/recovered.txt && cmp .venv/healthy.txt .venv/recovered.txt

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
