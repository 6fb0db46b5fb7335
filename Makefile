# Each target installs what it needs under .venv/, and recompiles whatever changed.
PYTHON ?= python3
ENVS ?= $(CURDIR)/.venv
BIN := $(ENVS)/main/bin
export PYTHONPATH := $(CURDIR)

.PHONY: build test lint clean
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

lint: $(ENVS)/main/run.installed $(ENVS)/main/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(shell find layoutmath -name '*.pyx' -o -name '*.pxd')
	$(BIN)/mypy

clean:
	rm -rf build dist site
	find layoutmath -name '*.so' -delete
