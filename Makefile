PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find devmem -name '*.pyx' -o -name '*.px[di]' -o -name '*.h')

# The tests start hundreds of interpreters. Without cached bytecode, each would compile devmem again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-install test-versions test-drivers test-windows test-libraries test-gpu
.PHONY: soak soak-asan wheel lint bench clean

demo: $(VENV)/.built
	@$(BIN)/python examples/quickstart.py

test: $(VENV)/.built $(VENV)/.tools
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

test-install: $(VENV)/.tools
	$(BIN)/python -m pytest tests/install/check_installs.py

# Makes an environment under build/versions for each set of versions, about 12 GB in all. ARGS can name some.
test-versions: $(VENV)/.built
	$(BIN)/python -m tests.versions $(ARGS)

# The same for five OpenCL drivers. It needs conda or micromamba, and apt-get with the right to install.
test-drivers: $(VENV)/.built
	$(BIN)/python -m tests.drivers $(ARGS)

# Builds Windows' wheel with MinGW, and tests it under Wine. It needs what test-drivers needs, and 3 GB.
test-windows: $(VENV)/.tools
	$(BIN)/python -m tests.windows $(ARGS)

# reikna, silx and pyFAI must give the same bytes under each flag of `devmem run`, and CLBlast, which comes from
# Debian's packages, the right ones on devmem's memory.
test-libraries: $(VENV)/.tools
	$(BIN)/python -m pip install -q --group libraries
	$(BIN)/python -m pytest tests/libraries $(ARGS)

# For a machine that already has a GPU, CuPy, Cython, setuptools, pytest and devmem's requirements.
# STANDIN=1 rehearses it without a GPU, which needs NVIDIA's headers: see tests/standin/building.py.
test-gpu:
	$(PYTHON) -m tests.gpu $(if $(STANDIN),--standin)

soak: soak-asan
	$(BIN)/python -m pytest --guard-bytes -k 'not recorded' tests/core/buffers tests/core/contexts \
		tests/core/ordering tests/core/pools tests/ownership/test_scopes.py tests/ownership/test_use.py \
		tests/tracking/test_pooled_arrays.py tests/diagnostics/test_snapshots.py tests/stress/test_chaos.py \
		tests/test_examples.py $(ARGS)
	$(BIN)/python -m pytest --soak tests/native tests/stress tests/workloads $(ARGS)

# A copy of the package, compiled with AddressSanitizer. Python's own allocator would hide its objects.
# It also hides where PyOpenCL's loader and NVRTC look for their libraries, hence LD_LIBRARY_PATH.
# The tests left out measure resident memory, or preload a library.
soak-asan: PACKAGES = $$(echo $(abspath $(VENV))/lib/*/site-packages)
soak-asan: $(VENV)/.built $(VENV)/.tools
	rm -rf build/asan
	CXXFLAGS='-fsanitize=address -fno-omit-frame-pointer -O1 -DCYTHON_USE_FREELISTS=0' LDFLAGS=-fsanitize=address \
		$(BIN)/python setup.py -q build --debug --build-base build/asan --build-lib build/asan/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		LD_LIBRARY_PATH="$(PACKAGES)/pyopencl/.libs:$(PACKAGES)/nvidia/cuda_nvrtc/lib" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PYTHONPATH=$(CURDIR)/build/asan/lib \
		$(BIN)/python -P -m pytest --import-mode=append --capture=sys --sanitized \
		-k 'not (flat or recorded or any_driver_call or (frees_its_memory or give_it_back or stays_small) and opencl)' \
		tests/native tests/core tests/ownership tests/backends tests/tracking tests/stress \
		tests/diagnostics/test_snapshots.py tests/diagnostics/test_peak.py tests/diagnostics/test_by_default.py $(ARGS)

# The wheel is for this Python version, and for Linux systems with a C library as new as its tag says.
wheel: $(VENV)/.made
	$(BIN)/python -m pip install -q --group wheel
	rm -rf build/wheel
	$(BIN)/python -m build -o build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair -w dist build/wheel/*.whl

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

bench: $(VENV)/.built $(VENV)/.tools
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.made:
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/python -m pip install -q 'pip>=25.1'
	@touch $@

# An editable install compiles in place, so it is done again when a compiled source changes.
$(VENV)/.built: $(VENV)/.made pyproject.toml setup.py $(NATIVE)
	@echo "Building devmem in $(VENV). This takes a minute or two."
	@$(BIN)/python -m pip install -q -e '.[pocl]'
	@$(BIN)/python tools/ensure_opencl.py
	@touch $@

$(VENV)/.tools: pyproject.toml | $(VENV)/.built
	$(BIN)/python -m pip install -q --group test
	touch $@

clean:
	rm -rf $(VENV) build dist && find devmem -name '*.so' -delete
