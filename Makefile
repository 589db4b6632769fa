PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CONDA ?= micromamba
VERSIONS := .venv-oldest .venv-newest-python .venv-newest-torch
CORE_TESTS := tests/unit/engine $(addprefix tests/integration/,transport spawning steps test_install.py \
	commands/test_run.py forensics/test_crash_evidence.py $(patsubst %,engine/test_%.py,same_batches \
	same_behaviour pinning iterator recovery verified_recovery stream_recovery faults \
	bad_samples lifecycle owned_generators recursion read_ahead early_batches))
SANDBOX_TESTS := $(addprefix tests/integration/,system/test_sandbox.py forksafety/test_offsets.py \
	$(patsubst %,engine/test_%.py,recovery memory pinning))
QUICK_TESTS := tests/unit $(addprefix tests/integration/,test_public_surface.py test_install.py \
	$(patsubst %,engine/test_%.py,iterator pinning faults))
SPAWN_TESTS := $(patsubst %,tests/integration/engine/test_%.py,iterator recovery)
PORTABLE_TESTS := $(addprefix tests/integration/,resume/test_stateful_loader.py $(patsubst %,engine/test_%.py,\
	same_batches same_behaviour pinning verified_recovery stream_recovery faults bad_samples owned_generators \
	state_loss exclusion))
PYTEST := $(BIN)/pytest --numprocesses 4 --dist worksteal

.PHONY: demo check test-quick test lint compile test-portable test-windows test-versions \
	test-oldest-frameworks test-sandbox test-vision test-gpu bench soak

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

check: lint compile
	$(PYTEST) $(QUICK_TESTS)

test: $(VENV)/.dev lint compile
	$(PYTEST)
	$(MAKE) test-portable

test-quick: $(VENV)/.dev compile
	$(PYTEST) -m 'not slow'

# The core tests once more, with Linux hidden. Each spawned worker imports torch anew, so most of them get
# theirs from a fork server that has imported it. Those too start with nothing but the pickle.
# Each file has a pytest of its own, since every worker leaves a torch_shm_manager of 56 MB until that ends.
test-portable: export HIDE_LINUX = 1
test-portable: export PYTHONPATH = $(CURDIR)/tests
test-portable: $(VENV)/.dev compile
	START_METHOD=spawn $(PYTEST) --timeout 600 $(SPAWN_TESTS)
	for file in $(PORTABLE_TESTS); do START_METHOD=forkserver $(PYTEST) --timeout 600 $$file || exit; done

# Windows's own CPython and torch under wine, with a wheel that is built from this checkout.
test-windows: $(VENV)/.check
	rm -rf build/windows
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir build/windows .
	PYTHON=$(BIN)/python CONDA=$(CONDA) tools/windows_python.sh --set-up build/windows/*.whl
	WINDOWS_PYTHON=$(CURDIR)/tools/windows_python.sh $(BIN)/pytest --numprocesses 2 tests/integration/portable

# Otherwise each script that a test runs compiles the package again, where bytecode is never written.
compile: $(VENV)/.check
	$(BIN)/python -m compileall -q src

lint: $(VENV)/.check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/waiting.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/throughput.py --chart docs/reference/speed.svg
	$(BIN)/python benchmarks/scaling.py

soak: $(VENV)/.check
	$(BIN)/python tools/soak/soak.py

# The oldest supported pair, the newest Python and the newest torch. Needs micromamba, or CONDA=conda.
test-versions: $(addsuffix /.ready,$(VERSIONS)) test-oldest-frameworks
	for environment in $(VERSIONS); do $$environment/bin/python -m pytest --numprocesses 3 $(CORE_TESTS) || exit; done

test-oldest-frameworks: .venv-oldest-frameworks/.ready
	.venv-oldest-frameworks/bin/python -m pytest tests/integration/resume/test_every_rank.py

.venv-oldest-frameworks/.ready: pyproject.toml requirements-oldest-frameworks.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r requirements-oldest-frameworks.txt -e .
	touch $@

# timm and ultralytics need torchvision, and with it a build of torch that takes gigabytes.
test-vision: .venv-vision/.ready
	.venv-vision/bin/python -m pytest tests/vision

.venv-vision/.ready: pyproject.toml requirements-vision.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r requirements-vision.txt -e .
	touch $@

test-gpu: $(VENV)/.dev compile
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(PYTEST) tests/gpu tests/integration/resume/test_every_rank.py::test_the_accelerators_generator

# Under gVisor, as on Modal and Cloud Run. Needs root and Debian's runsc package.
test-sandbox: $(VENV)/.dev
	runsc --network=none --ignore-cgroups do $(BIN)/python -m pytest -p no:cacheprovider $(SANDBOX_TESTS)

.venv-oldest/.ready: PACKAGES = python=3.10 pytorch-cpu=2.0 'numpy<2'
.venv-newest-python/.ready: PACKAGES = python=3.14 pytorch-cpu numpy
.venv-%/.ready: pyproject.toml
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge pip $(PACKAGES)
	$(@D)/bin/python -m pip install --quiet -e . hypothesis psutil pytest pytest-timeout pytest-xdist
	touch $@

# conda-forge lags behind, so this is PyPI's build, which takes gigabytes.
.venv-newest-torch/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'torch==2.16.*' numpy -e . hypothesis pytest pytest-timeout pytest-xdist
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml requirements-demo.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r requirements-demo.txt -e .
	touch $@

$(VENV)/.bench: $(VENV)/.demo requirements-bench.txt
	$(BIN)/pip install --quiet -r requirements-bench.txt
	touch $@

$(VENV)/.check: $(VENV)/.demo requirements-check.txt
	$(BIN)/pip install --quiet -r requirements-check.txt
	touch $@

$(VENV)/.dev: $(VENV)/.check requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@
