# Each target but gpu-check creates the environment first, if it is missing or out of date.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
DEVICE ?= cpu
BIN := $(VENV)/bin
SOURCES := $(sort $(shell find trainer strategies callbacks -name '*.py'))
# Only what is imported gets compiled, and then once: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint benchmark gpu-check

demo: $(VENV)/installed
	$(BIN)/python examples/gpt.py $(ARGS)

test: $(VENV)/installed-tools
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-all: $(VENV)/installed-tools
	$(BIN)/python -m pytest -n 2 -m '' $(ARGS)

lint: $(VENV)/installed-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.src $(BIN)/lint-imports --no-cache

benchmark: $(VENV)/installed-peers
	$(BIN)/python benchmarks/step_time.py --device $(DEVICE)
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/distributed.py --device $(DEVICE) --plot docs/images/strategies.png $(ARGS)
	$(BIN)/python benchmarks/communication.py
	$(BIN)/python benchmarks/tensor_parallel.py --device $(DEVICE)

# It installs nothing, and uses the torch that PYTHON has.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A strict editable install holds exactly the files that a wheel would.
# It lists the files once, so it is repeated when they change.
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --config-settings editable_mode=strict --editable

$(VENV)/installed: pyproject.toml $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)'
	$(INSTALL) .
	touch $@

$(VENV)/installed-tools: pyproject.toml $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)'
	$(INSTALL) '.[test,lint]'
	touch $@ $(VENV)/installed

$(VENV)/installed-peers: pyproject.toml $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)'
	$(INSTALL) '.[benchmark]'
	touch $@ $(VENV)/installed
