PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint bench soak clean

demo: $(VENV)/.demo
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.test
	$(BIN)/python -m pytest

# For a machine that already has CuPy and a GPU. It installs nothing.
test-gpu:
	$(PYTHON) -m pytest --backend=cuda --require-gpu tests/contract tests/backends/cuda tests/test_examples.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.demo: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'
	$(BIN)/python -m pip install -q -e '.[pocl]'
	$(BIN)/python tools/ensure_opencl.py
	touch $@

$(VENV)/.test: $(VENV)/.demo
	$(BIN)/python -m pip install -q --group test
	touch $@

clean:
	rm -rf $(VENV) build dist
