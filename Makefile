PYTHON ?= $(shell command -v python$$(cat .python-version) || command -v python3.15 || echo python3)
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install -q --disable-pip-version-check
UV_INSTALL := $(PIP_INSTALL) uv && $(BIN)/uv pip install -q --python $(BIN)/python
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --maxschedchunk 1

.PHONY: demo test lint thorough mutants gpu

demo: .venv/installed
	$(BIN)/twinformer demo

test: .venv/installed-dev
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

thorough: .venv/installed-dev
	PARITY_THOROUGH=1 $(PYTEST) --timeout 0 -m hypothesis

mutants: .venv/installed-mutants
	$(BIN)/pytest -q parity_tests/mutants
	$(BIN)/python -m parity_tests.mutants

# make gpu CORPUS=train.tsv.gz TEST=test.tsv PARTS="train translate"
gpu: .venv/installed-dev .venv/installed-benchmarks
	$(BIN)/python -m benchmarks.gpu $(PARTS) $(if $(CORPUS),--corpus "$(CORPUS)") $(if $(TEST),--test "$(TEST)")

$(BIN)/python:
	@$(PYTHON) -c "import sys; sys.version_info >= (3, 12) or sys.exit('$(PYTHON) is older than 3.12: run make PYTHON=PATH')"
	$(PYTHON) -m venv .venv

# An installed torch is kept. Otherwise uv selects the build that matches the GPU driver or, with no GPU, the CPU build,
# which saves 5 GB on Linux. If PyTorch's own package index is unreachable, pip installs the default build.
.venv/has-torch: | $(BIN)/python
	if $(BIN)/python -c "import torch" 2>/dev/null; then true; \
	elif nvidia-smi -L >/dev/null 2>&1 || rocminfo >/dev/null 2>&1; then \
		$(UV_INSTALL) --torch-backend=auto "torch>=2.11" || $(PIP_INSTALL) torch; \
	else \
		$(UV_INSTALL) --torch-backend=cpu -c constraints.txt torch || \
		{ echo "The CPU build of torch is unavailable. Installing the default build."; \
		$(PIP_INSTALL) -c constraints.txt torch; }; \
	fi
	touch $@

.venv/installed: pyproject.toml .venv/has-torch
	$(PIP_INSTALL) -e .
	touch $@

# One stamp file for each extra in pyproject.toml.
.venv/installed-%: pyproject.toml .venv/has-torch
	$(PIP_INSTALL) -e ".[$*]"
	touch $@
