# Needs Python 3.11 or later, make and a C compiler. Everything is installed into .venv.

IS_RECENT := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
	$$name -c '$(IS_RECENT)' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PIP := $(BIN)/python $(INSTALL)
# With core in the same command, pip resolves `bee-core` to this checkout and never to an index.
# The filter drops a notice that setuptools would print for every package.
EDITABLE := PYTHONWARNINGS='ignore:Editable installation' $(PIP) --no-build-isolation

PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
PACKAGES := $(patsubst %/py.typed,%,$(wildcard plugins/*/bee_*/py.typed))
EXAMPLE_PLUGINS := $(patsubst %/pyproject.toml,./%,$(wildcard examples/*/pyproject.toml))
EXAMPLE_SOURCES := $(wildcard examples/*/*.py) $(dir $(wildcard examples/*/*/__init__.py))
NATIVE := $(shell find bee_core plugins -name build -prune -o \
	\( -name '*.pyx' -o -name '*.pxi' -o -name '*.c' -o -name '*.h' \) -print)
# GPU libraries come only where a driver answers, in the version that it supports.
EXTRAS_plugins/backend_cuda = $(shell $(PYTHON) plugins/backend_cuda/driver_extra.py)
# A worker for each core, which a pool of BLAS threads in each would only slow.
IN_PARALLEL := --numprocesses auto --dist worksteal
test test-slow test-dist: export OPENBLAS_NUM_THREADS = 1

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_DRAFTER := plugins/spec_dflash/drafters/smollm2-135m-instruct.gguf

.PHONY: run install dist test test-slow test-cuda test-examples test-dist bench fuzz lint clean python

run: install  ## Edit a piece of code with a turbo3 cache, CopySpec and a DFlash drafter.
	$(BIN)/bee run -hf $(DEMO_MODEL) -f examples/edit-prompt.txt --temp 0 -n 600 \
		--cache-type-k turbo3 --cache-type-v turbo3 \
		--spec-type copyspec,dflash --spec-draft-model $(DEMO_DRAFTER)

# In an iCloud folder, .venv gains the hidden flag, and Python then skips its .pth files.
install: .venv/installed  ## Core and every plugin.
	@test "$$(uname)" != Darwin || chflags -R nohidden .venv

dist: | python  ## An sdist of core and of each plugin, and from it a wheel for PYTHON, in dist/.
	rm -rf dist
	$(PYTHON) -m venv --clear build/builder
	build/builder/bin/python $(INSTALL) build setuptools Cython
	for project in . $(PLUGINS); do \
		build/builder/bin/pyproject-build --quiet --no-isolation --outdir dist $$project || exit; \
	done

test: .venv/developing  ## Every test that needs no download, emulator or GPU.
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow and not cuda"

test-slow: .venv/developing  ## Real models, emulated instruction sets, a browser, sanitizers.
	$(BIN)/pytest $(IN_PARALLEL) -m "slow and not cuda"

test-cuda: .venv/developing  ## The conformance suite and the models, on an NVIDIA card.
	$(BIN)/pytest -m cuda

test-examples: .venv/developing  ## The examples. Their plugins are installed for this run only.
	rm -rf build/examples
	$(PIP) --no-deps --no-build-isolation --target build/examples $(EXAMPLE_PLUGINS)
	PYTHONPATH=build/examples $(BIN)/pytest examples

# PYTHONSAFEPATH keeps the sources here from hiding the wheels in the tests' subprocesses.
test-dist: dist  ## Every way to install, and `make test` on the wheels, under PYTHON.
	$(PYTHON) -m venv --clear build/tester
	build/tester/bin/python $(INSTALL) dist/*.whl --requirement requirements-dev.txt
	BEE_DIST=dist build/tester/bin/pytest tests/test_packaging.py
	PYTHONSAFEPATH=1 build/tester/bin/pytest $(IN_PARALLEL) -m "not slow and not cuda"

bench: .venv/developing  ## The CPU's tables beside llama.cpp; rewrites the docs' figures and plots.
	$(BIN)/python benchmarks/suite.py $(BENCH_FLAGS)

fuzz: .venv/developing  ## Each fuzzer for two minutes.
	$(BIN)/python -m fuzz

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy bee_core benchmarks fuzz $(PACKAGES) $(EXAMPLE_SOURCES) \
		$(wildcard plugins/*/drafters/*.py)
	$(BIN)/lint-imports

clean:
	rm -rf .venv build dist plugins/*/build
	find bee_core plugins -name '*.so' -delete

python:
	@test -n "$(PYTHON)" || { echo "Bee needs Python 3.11 or later. Install it, or set PYTHON."; exit 2; }

.venv/tools: constraints.txt | python
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip setuptools Cython
	touch $@

.venv/installed: .venv/tools pyproject.toml setup.py $(PLUGINS:=/pyproject.toml) $(NATIVE)
	@echo "Building Bee. The kernels take a few minutes to compile."
	$(EDITABLE) -e . $(foreach plugin,$(PLUGINS),-e '$(plugin)$(EXTRAS_$(plugin))')
	$(BIN)/python -m compileall -q bee_core $(PACKAGES)
	touch $@

.venv/developing: .venv/installed requirements-dev.txt | install
	$(PIP) --requirement requirements-dev.txt
	touch $@
