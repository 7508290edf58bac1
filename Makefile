PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
SPECS := pyproject.toml constraints.txt

.PHONY: demo test lint trainers clean

demo: $(VENV)/.has-gpuward
	@$(BIN)/gpuward demo

# The tests mostly wait on other processes, so using more workers than cores is still faster. They
# start hundreds of bots, each of which would compile the source if PYTHONDONTWRITEBYTECODE is set.
test: $(VENV)/.has-test
	$(BIN)/python -m compileall -q bot collectors tests/standins tests/support
	$(BIN)/pytest -n 4 --dist worksteal $(if $(HEAVY),,--light) $(ARGS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs PyTorch and the training frameworks. Without them, the tests that need them are skipped.
trainers: $(VENV)/.has-trainers

clean:
	rm -rf $(VENV) build dist .mypy_cache .ruff_cache .pytest_cache .hypothesis

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"gpuward needs Python 3.11 or later. Name one: make PYTHON=/path/to/python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-gpuward: $(SPECS) | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

$(VENV)/.has-%: $(SPECS) | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	@touch $@ $(VENV)/.has-gpuward
