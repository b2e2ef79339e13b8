# Needs Python 3.11 or later, make and a C compiler. Everything is installed into .venv.

IS_RECENT := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for name in python3 python3.13 python3.12 python3.11; do \
	$$name -c '$(IS_RECENT)' 2>/dev/null && echo $$name && break; done)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# With core in the same command, pip resolves `bee-core` to this checkout and never to an index.
EDITABLE := $(PIP) --no-build-isolation

PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
PACKAGES := $(foreach plugin,$(notdir $(PLUGINS)),plugins/$(plugin)/bee_$(plugin))
EXAMPLES := $(patsubst %/pyproject.toml,%,$(wildcard examples/*/pyproject.toml))
NATIVE := $(shell find bee_core plugins -name build -prune -o \
	\( -name '*.pyx' -o -name '*.pxi' -o -name '*.c' -o -name '*.h' \) -print)
# GPU libraries come only where a driver answers, in the version that it supports.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[23]\).*/\1/p')
EXTRAS_plugins/backend_cuda := $(if $(CUDA),[cuda$(CUDA)])

DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: run install test test-slow test-cuda test-examples lint clean

run: install  ## Edit a piece of code with a turbo3 cache and CopySpec.
	$(BIN)/bee run -hf $(DEMO_MODEL) -f examples/edit-prompt.txt --temp 0 -n 600 \
		--cache-type-k turbo3 --cache-type-v turbo3 --spec-type copyspec

install: .venv/installed  ## Core and every plugin.

test: .venv/developing  ## Every test that needs no download, emulator or GPU.
	$(BIN)/pytest -m "not slow and not cuda"

test-slow: .venv/developing  ## Real models, emulated instruction sets, a browser, packaging.
	$(BIN)/pytest -m "slow and not cuda"

test-cuda: .venv/developing  ## The conformance suite and the models, on an NVIDIA card.
	$(BIN)/pytest -m cuda

test-examples: .venv/developing  ## The example plugins, installed for this run only.
	rm -rf build/examples
	$(PIP) --no-deps --no-build-isolation --target build/examples $(EXAMPLES:%=./%)
	PYTHONPATH=build/examples $(BIN)/pytest $(EXAMPLES)

lint: .venv/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy bee_core benchmarks $(PACKAGES) $(filter-out %.egg-info,$(wildcard examples/*/bee_*))
	$(BIN)/lint-imports

clean:
	rm -rf .venv build plugins/*/build
	find bee_core plugins -name '*.so' -delete

.venv/tools: constraints.txt
	@test -n "$(PYTHON)" || { echo "Bee needs Python 3.11 or later. Install it, or set PYTHON."; exit 2; }
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip setuptools Cython
	touch $@

.venv/installed: .venv/tools pyproject.toml setup.py $(PLUGINS:=/pyproject.toml) $(NATIVE)
	@echo "Building Bee. The kernels take a few minutes to compile."
	$(EDITABLE) -e . $(foreach plugin,$(PLUGINS),-e '$(plugin)$(EXTRAS_$(plugin))')
	$(BIN)/python -m compileall -q bee_core $(PACKAGES)
	touch $@

.venv/developing: .venv/installed requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	touch $@
