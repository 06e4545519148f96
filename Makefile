# Each target first makes a virtual environment in $(VENV), if there is none, and installs icdsl in it.

VENV ?= .venv
RECENT := import sys; sys.exit(sys.version_info < (3, 11))
PYTHON ?= $(shell for p in python3 python python3.14 python3.13 python3.12 python3.11; do \
	$$p -c '$(RECENT)' 2>/dev/null && echo $$p && break; done)
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

.PHONY: example test test-exhaustive lint

example: $(VENV)/has-test
	$(BIN)/icdsl plan specs/qwen3.icn --out plan.json --report plan.html

test: $(VENV)/has-test
	$(PYTEST) -m "not exhaustive"

test-exhaustive: $(VENV)/has-test
	$(PYTEST) -m exhaustive

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A stamp for each extra of pyproject.toml that is installed.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	$(BIN)/python -m compileall -q icdsl
	touch $@

$(BIN)/pip:
	$(if $(PYTHON),,$(error icdsl needs Python 3.11 or later; name one with `make PYTHON=/path/to/python`))
	$(PYTHON) -m venv $(VENV)
