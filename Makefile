# Each target installs what it needs under .venv/, and recompiles whatever changed.
PYTHON ?= python3
ENVS ?= $(CURDIR)/.venv
BIN := $(ENVS)/main/bin
export PYTHONPATH := $(CURDIR)

.PHONY: test-aarch64 build test lint clean
.SECONDARY:

$(ENVS)/%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"

# .venv/ENV/GROUP.installed: a dependency group of pyproject.toml, in that environment.
.SECONDEXPANSION:
$(ENVS)/%.installed: pyproject.toml | $$(@D)/pyvenv.cfg
	$(@D)/bin/python -m pip install --quiet --group $(*F)
	@touch $@

build: $(ENVS)/main/run.installed
	$(BIN)/python setup.py --quiet build_ext --inplace

test: build $(ENVS)/main/test.installed
	$(BIN)/python -m pytest -q

# The C kernels on an emulated ARM CPU. On Debian: apt-get install gcc-aarch64-linux-gnu qemu-user
test-aarch64:
	mkdir -p build
	aarch64-linux-gnu-gcc -O3 -ffp-contract=off -static -pthread -I. tests/core/kernels_selftest.c -lm -o build/selftest-aarch64
	qemu-aarch64 build/selftest-aarch64

lint: $(ENVS)/main/run.installed $(ENVS)/main/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(shell find layoutmath -name '*.pyx' -o -name '*.pxd')
	$(BIN)/mypy

clean:
	rm -rf build dist site
	find layoutmath -name '*.so' -delete
