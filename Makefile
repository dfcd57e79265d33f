PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PXD := $(shell find devmem -name '*.pxd')
INTERPRETED := PYTHONPATH=$(CURDIR)/build/interpreted $(BIN)/python -P -m pytest --import-mode=append --core=interpreted

.PHONY: demo test test-compiled test-interpreted test-install test-gpu soak lint bench clean build/interpreted

demo: $(VENV)/.built
	$(BIN)/python examples/quickstart.py

test: test-compiled test-interpreted

test-compiled: $(VENV)/.built $(VENV)/.tools
	$(BIN)/python -m pytest --core=compiled $(ARGS)

test-interpreted: $(VENV)/.tools build/interpreted
	$(INTERPRETED) $(ARGS)

test-install: $(VENV)/.tools
	$(BIN)/python -m pytest tests/install/check_installs.py

# For a machine that already has CuPy, a GPU, pytest, attrs and devmem's own requirements. It installs nothing.
test-gpu:
	$(PYTHON) -m pytest --backend=cuda --require-gpu -k "not dask" tests/contract tests/backends/cuda \
		tests/stress/test_chaos.py tests/workloads/test_batches.py tests/test_examples.py

soak: ARGS = --soak tests/stress tests/workloads
soak: test

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: $(VENV)/.built $(VENV)/.tools
	$(BIN)/python -m benchmarks $(ARGS)

# The package as it is installed where there is no C compiler.
build/interpreted:
	rm -rf $@ && mkdir -p $@ && cp -R devmem $@ && find $@ -name '*.so' -delete

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'pip>=25.1'
	touch $@

# An editable install compiles in place, so it is done again when a compiled source changes.
$(VENV)/.built: $(VENV)/.made pyproject.toml setup.py $(PXD) $(PXD:.pxd=.py)
	$(BIN)/python -m pip install -q -e '.[pocl]'
	$(BIN)/python tools/ensure_opencl.py
	touch $@

$(VENV)/.tools: pyproject.toml | $(VENV)/.built
	$(BIN)/python -m pip install -q --group test
	touch $@

clean:
	rm -rf $(VENV) build dist && find devmem -name '*.so' -delete
