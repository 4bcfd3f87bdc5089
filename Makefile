PYTHON ?= python3
BIN := .venv/bin
TRAIN := $(BIN)/npu-async run --nproc 4
READY := .venv/.ready
NO_DNS := RES_OPTIONS=attempts:0 TORCH_CPP_LOG_LEVEL=ERROR # as tests/conftest.py sets
TORCH := torch==2.13.0
TESTED := $(TORCH) ray==2.61.0 accelerate==1.16.0 transformers==5.27.1
CLIENTS ?= huggingface deepspeed llamafactory swift
.PHONY: demo built test quick clients stress lint golden bench bench-recovery

demo: $(READY)
	$(BIN)/npu-async demo
	@echo; echo "A torch_npu script, unmodified: first with no fault, then with one."
	$(TRAIN) docs/examples/train.py > .venv/healthy.txt && cat .venv/healthy.txt
	$(TRAIN) --fault uce:rank=1,step=3,target=param docs/examples/train.py > .venv/recovered.txt
	cat .venv/recovered.txt && cmp .venv/healthy.txt .venv/recovered.txt

# Bytecode too, as an installed package has it, even where Python is told to write none.
built: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/npu-async build

test: built
	$(BIN)/pytest -q -n 2 --dist worksteal
	$(NO_DNS) $(BIN)/npu-async run -- pytest -q tests/on_device

quick: $(READY)
	$(BIN)/pytest -q -m "not slow"
	$(NO_DNS) $(BIN)/npu-async run -- pytest -q tests/on_device --ignore tests/on_device/test_opinfo.py

clients: built $(CLIENTS:%=.clients/%/.ready)
	$(BIN)/pytest -q -n 2 --dist worksteal --timeout 900 $(CLIENTS:%=tests/clients/test_%.py)

# Four at a time, so that every core of a small machine is busy throughout.
stress: built
	seq 20 | xargs -P 4 -I{} $(BIN)/pytest -q -p no:cacheprovider -m faults_between_processes

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

golden: $(READY)
	$(BIN)/pytest -q tests/analysis/test_golden.py tests/test_public_surface.py tests/ops/test_operators.py --update-golden

bench: built
	$(BIN)/python benchmarks/run.py

bench-recovery: $(READY)
	$(BIN)/python benchmarks/recovery.py

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check $(TESTED) --editable ".[dev,ray,huggingface]"
	touch $@

# No job needs torchvision or torchaudio's compiled part, which do not load beside a CPU-only torch.
.clients/%/.ready: tests/clients/requirements/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check $(TORCH) -r $< --editable .
	$(@D)/bin/pip uninstall --quiet --yes torchvision
	rm -rf $(@D)/lib/*/site-packages/torchaudio/lib
	touch $@
