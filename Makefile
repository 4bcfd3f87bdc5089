PYTHON ?= python3
ENV := .venv
BIN := $(ENV)/bin
TRAIN := $(BIN)/npu-async run --nproc 4
INSTALLED := $(ENV)/.installed
READY := $(ENV)/.ready
NO_DNS := RES_OPTIONS=attempts:0 TORCH_CPP_LOG_LEVEL=ERROR # as tests/conftest.py sets
TORCH_VERSION := 2.13.0
LOCK := constraints.txt
MATRIX ?= 3.10-2.7.1 3.11-2.10 3.13-newest # Python and torch
PIP := pip install --disable-pip-version-check
CLIENTS ?= huggingface deepspeed llamafactory swift torchtitan vllm verl
BY_SHAPES := tests/by_shapes
SIDE_BY_SIDE = $(MAKE) --no-print-directory --jobs 2 --output-sync
SANITIZED := NPU_ASYNC_CACHE=$(abspath $(ENV))/sanitized # since the cache's key leaves out CXX
.PHONY: test-on-host test-in-idle-time test-opinfo test-on-device test-by-shapes sanitize
.PHONY: demo built test quick lock matrix oldest clients stress lint docs golden bench bench-recovery

demo: $(INSTALLED)
	$(BIN)/npu-async demo
	@echo; echo "A torch_npu script, unmodified: first with no fault, then with one."
	$(TRAIN) docs/examples/train.py > $(ENV)/healthy.txt && cat $(ENV)/healthy.txt
	$(TRAIN) --fault uce:rank=1,step=3,target=param docs/examples/train.py > $(ENV)/recovered.txt
	cat $(ENV)/recovered.txt && cmp $(ENV)/healthy.txt $(ENV)/recovered.txt
	@echo; echo "How would a 7B model do on 1,024 devices? It runs at full size, by shapes alone."
	$(BIN)/npu-async plan --nproc 8 --nnodes 128 docs/examples/llama_7b.py

# Bytecode too, as an installed package has it, even where Python is told to write none.
built: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/npu-async build

test: built
	$(MAKE) --no-print-directory --jobs 2 test-on-host test-in-idle-time

test-on-host:
	$(BIN)/pytest -q -n 2 --dist worksteal

# The tests of jobs wait for a quarter of their time, which is enough for these.
test-in-idle-time:
	output=$$(nice -n 5 $(MAKE) --no-print-directory --jobs 1 --keep-going \
		test-opinfo test-on-device test-by-shapes 2>&1); \
		status=$$?; printf '%s\n' "$$output"; exit $$status

quick: built
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"
	$(SIDE_BY_SIDE) test-on-device test-by-shapes BY_SHAPES=tests/by_shapes/test_values.py

# Each of these is one process on the emulator, and so keeps one core busy.
test-opinfo:
	$(NO_DNS) $(BIN)/npu-async run -- pytest -q tests/on_device/test_opinfo.py

test-on-device:
	$(NO_DNS) $(BIN)/npu-async run -- pytest -q tests/on_device --ignore tests/on_device/test_opinfo.py

test-by-shapes:
	$(NO_DNS) $(BIN)/npu-async run --shapes-only -- pytest -q $(BY_SHAPES)

# Python itself is not instrumented, so the sanitizer's runtime is preloaded. So is C++'s, since
# the sanitizer looks for the function that throws as it starts. pytest must not hold its report back.
sanitize: $(READY)
	$(SANITIZED) CXX="$(CXX) -fsanitize=address -fno-omit-frame-pointer -g1" $(BIN)/npu-async build
	$(SANITIZED) ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTEST_ADDOPTS=--capture=sys \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(MAKE) test-on-device test-by-shapes BY_SHAPES=tests/by_shapes/test_values.py

# PyPI's torch stands in for the CPU build, which needs the same packages less those for CUDA.
lock: .venv/.torch
	.venv/bin/$(PIP) --quiet uv
	echo torch==$(TORCH_VERSION) | .venv/bin/uv pip compile --quiet pyproject.toml - --all-extras \
		--universal --python-version 3.10 --no-header --no-annotate > .venv/resolved.txt
	{ echo '# The versions that `make test` installs. `make lock` renews them.'; \
		grep -vE '^(cuda-|nvidia-|triton=)' .venv/resolved.txt; } > $(LOCK)

# Afresh and unlocked, so that it tries the newest release of every dependency.
matrix:
	for pair in $(MATRIX); do \
		rm -rf .matrix/$$pair && $(MAKE) test ENV=.matrix/$$pair LOCK= || exit; done

oldest:
	$(MAKE) quick demo ENV=.matrix/$(firstword $(MATRIX)) LOCK=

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

# It fails on a link to a page or a heading that does not exist.
docs: $(READY)
	$(BIN)/mkdocs build

golden: $(READY)
	$(BIN)/pytest -q tests/test_reference_pages.py tests/analysis/test_golden.py tests/test_public_surface.py tests/test_patches.py tests/ops/test_operators.py tests/settings/test_variables.py --update-golden

bench: built .clients/deepspeed/.ready
	$(BIN)/python benchmarks/run.py

bench-recovery: $(READY)
	$(BIN)/python benchmarks/recovery.py

# A plain `pip install torch` would fetch gigabytes of CUDA. uv knows where the CPU builds are.
define cpu_torch
	@echo "Installing torch $(TORCH_VERSION) for the CPU in $(1), which takes 1 GB and about a minute"
	@$(PYTHON) -m venv $(1)
	@$(1)/bin/$(PIP) --quiet torch==$(TORCH_VERSION)+cpu 2>/dev/null || { $(1)/bin/$(PIP) --quiet uv && \
		$(1)/bin/uv pip install --python $(1)/bin/python --torch-backend cpu torch==$(TORCH_VERSION); }
endef

.venv/.torch:
	$(call cpu_torch,.venv)
	@touch $@

.matrix/%/.torch:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		pip python=$(subst -, pytorch-cpu=,$(subst newest,*,$*)) $(if $(findstring 2.7,$*),pybind11=3.0)
	@touch $@

$(INSTALLED): $(ENV)/.torch pyproject.toml $(LOCK)
	@echo "Installing npu_async"
	$(BIN)/$(PIP) --quiet $(LOCK:%=--constraint %) --editable .
	@touch $@

$(READY): $(INSTALLED)
	@echo "Installing what the tests need"
	$(BIN)/$(PIP) --quiet $(LOCK:%=--constraint %) --editable ".[dev,ray,huggingface]"
	$(BIN)/$(PIP) --quiet --upgrade --no-deps --target $(ENV)/real-torch-npu torch-npu==2.13.0
	@touch $@

# A package that pins a torch of its own, or needs the real torch_npu, is in a .no-deps.txt file.
# No job needs the compiled parts of torchvision and torchaudio, which do not load beside a CPU-only torch.
.clients/%/.ready: tests/clients/requirements/%.txt pyproject.toml
	$(call cpu_torch,$(@D))
	$(@D)/bin/$(PIP) --quiet torch==$(TORCH_VERSION) -r $< --editable .
	$(@D)/bin/pip uninstall --quiet --yes torchvision
	for list in $(wildcard $(<:.txt=.no-deps.txt)); do $(@D)/bin/$(PIP) --quiet --no-deps -r $$list; done
	rm -rf $(@D)/lib/*/site-packages/torchaudio/lib
	@touch $@
