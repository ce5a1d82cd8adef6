# Each target does its own set-up, in $(VENV). `make test TORCH=2.14.1` uses another torch.
TORCH ?= 2.13.0
VENV ?= .venv
PYTHON ?= python3

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
NATIVE_SOURCES := CMakeLists.txt $(wildcard csrc/*/*)

# A compile error must stop the build, rather than give a package without its kernels.
export NJT_REQUIRE_KERNELS := 1

.PHONY: demo test test-core test-compile-all test-inductor test-properties test-programs test-install \
  test-triton test-triton-all gpu-report test-waits test-clang test-abi3 sweep sweep-models \
  sweep-modalities lint sanitize neon bench \
  test-release docs

demo: $(VENV)/njt-$(TORCH).stamp
	$(BIN)/python examples/demo.py $(ARGS)

# One thread for each worker, or OpenMP's idle threads spin on the other worker's core.
test: $(VENV)/test-$(TORCH).stamp
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# What depends most on the version of torch.
test-core: $(VENV)/test-$(TORCH).stamp
	$(MAKE) test ARGS="tests/core tests/attention tests/compile tests/private_torch \
	  tests/integrations/test_tensor_parallel.py"

test-compile-all: $(VENV)/test-$(TORCH).stamp
	$(MAKE) test ARGS="tests/compile/test_database.py --compile-all"

test-inductor: $(VENV)/test-$(TORCH).stamp
	$(MAKE) test ARGS="tests/compile/test_database.py --inductor-tenth -k test_inductor"

# The Triton kernels on the interpreter, and compiled for GPUs that need not be there.
test-triton: $(VENV)/test-$(TORCH).stamp $(VENV)/interpreter-$(TORCH).stamp
	TRITON_INTERPRET=1 NJT_TRITON=1 $(MAKE) test ARGS="tests/triton $(ARGS)"

test-triton-all:
	$(MAKE) test-triton ARGS=--triton-all

# Uses the packages that $(PYTHON) has, since a GPU's machine has its own build of torch.
gpu-report:
	$(PYTHON) -m tests.gpu.report $(ARGS)

# The op database and the text architectures on a simulated device. `make test` runs a few of each.
test-waits: $(VENV)/test-$(TORCH).stamp
	OMP_NUM_THREADS=1 $(BIN)/python -m opinfo.waits $(ARGS)
	$(if $(ARGS),,OMP_NUM_THREADS=1 $(BIN)/python -m tests.waits.sweep)

MINUTES ?= 20
test-properties: $(VENV)/test-$(TORCH).stamp
	NJT_PROPERTY_MINUTES=$(MINUTES) $(BIN)/python -m pytest tests/properties \
	  tests/vectorize/test_idioms.py tests/vectorize/test_database.py

# 20,000 random dense programs under njt.vectorize, and 300 compiled ones.
test-programs: $(VENV)/test-$(TORCH).stamp
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.vectorize.programs $(ARGS)

# Installs with the compiler hidden, and uses the result.
test-install: $(VENV)/torch-$(TORCH).stamp
	tests/install/run.sh no-compiler $(BIN)/python

# Installs the last commit from a wheel and from a git URL, and runs the tutorial with each.
test-release: $(VENV)/test-$(TORCH).stamp
	tests/install/run.sh release $(BIN)/python

CLANG ?= clang++
test-clang: $(VENV)/test-$(TORCH).stamp
	CXX=$(CLANG) tests/install/run.sh kernels $(BIN)/python

# Builds a wheel with the headers of one Python, and calls it from another.
NEW_PYTHON ?= python3.13
OLD_PYTHON ?= python3.10
test-abi3:
	tests/install/run.sh abi3 $(NEW_PYTHON) $(OLD_PYTHON)

# Gives jagged tensors to all of PyTorch's ops, and brings the counts in docs/ops.md up to date.
sweep: $(VENV)/test-$(TORCH).stamp
	$(BIN)/python -m opinfo.sweep $(ARGS)
	$(BIN)/python -m opinfo.docs

# Builds each text architecture of transformers tiny, and brings docs/models.md up to date.
sweep-models: $(VENV)/test-$(TORCH).stamp
	mkdir -p build
	$(BIN)/python -m tests.integrations.architectures > build/architectures.log
	$(BIN)/python -m tests.integrations.architectures --write build/architectures.log

# The same for the architectures that take audio, images, or either with text.
MODALITIES ?= audio vision multimodal
sweep-modalities: $(VENV)/test-$(TORCH).stamp
	mkdir -p build
	for group in $(MODALITIES); do \
	  $(BIN)/python -m tests.integrations.modalities $$group > build/$$group.log && \
	  $(BIN)/python -m tests.integrations.modalities $$group --write build/$$group.log || exit 1; \
	done

lint: $(VENV)/lint-$(TORCH).stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	git ls-files '*.cpp' '*.h' | xargs $(BIN)/clang-format --dry-run --Werror

# The searchable site, in build/site. A broken link or anchor fails the build.
docs: $(VENV)/docs-$(TORCH).stamp
	$(BIN)/python -m mkdocs build

FUZZ_SECONDS ?= 120
sanitize: $(VENV)/test-$(TORCH).stamp
	$(PIP) "cmake>=3.26" ninja
	PATH="$(abspath $(BIN)):$$PATH" tests/sanitize/run.sh --seconds $(FUZZ_SECONDS)

# Needs an aarch64 cross compiler and qemu; see the script.
neon:
	tests/neon/run.sh

bench: $(VENV)/bench-$(TORCH).stamp
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/torch-$(TORCH).stamp:
	@echo "Installing torch $(TORCH) into $(VENV)"
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/*.stamp
	$(PIP) torch==$(TORCH) numpy
	touch $@

$(VENV)/njt-$(TORCH).stamp: $(VENV)/torch-$(TORCH).stamp pyproject.toml $(NATIVE_SOURCES)
	@echo "Building njt's kernels, which takes about a minute"
	$(PIP) --no-deps --editable .
	touch $@

# Installs the packages of one extra, without building njt again.
REQUIREMENTS_OF = import sys, re, importlib.metadata as m; \
  print(*(r.split(";")[0] for r in m.requires("njt") if re.search(f"extra == .{sys.argv[1]}.", r)), sep="\n")

$(VENV)/%-$(TORCH).stamp: $(VENV)/njt-$(TORCH).stamp
	@echo "Installing the $* packages"
	@$(BIN)/python -c '$(REQUIREMENTS_OF)' $* > $(VENV)/$*.txt
	$(PIP) torch==$(TORCH) --requirement $(VENV)/$*.txt
	touch $@
