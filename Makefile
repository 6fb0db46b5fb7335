# Each target installs what it needs under .venv/, and recompiles whatever changed.
PYTHON ?= python3
ENVS ?= $(CURDIR)/.venv
BIN := $(ENVS)/main/bin
export PYTHONPATH := $(CURDIR)
export PATH := $(BIN):$(PATH):$(ENVS)/servers/bin
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# A file's tests stay in one worker, since they share launches of MPI.
PARALLEL ?= --numprocesses=auto --maxprocesses=4 --dist=loadfile

.PHONY: build servers demo test conformance style lint hooks docs bench clean sanitize coverage
.PHONY: test-slow test-long test-openmpi test-peers test-gpu test-install test-network test-aarch64
.SECONDARY:

build: $(ENVS)/main/run.installed
	@echo "Compiling what changed; the first time takes a minute or two."
	@$(BIN)/python setup.py --quiet build_ext --inplace

# MODEL is a name on the Hugging Face hub, or a folder. It reaches the demo through the environment, as text.
demo: export LAYOUTMATH_DEMO_MODEL := $(value MODEL)
demo: build
	$(BIN)/mpiexec -n 4 $(BIN)/python examples/reshard_gpt2.py $${LAYOUTMATH_DEMO_MODEL:+-- "$$LAYOUTMATH_DEMO_MODEL"}

# The tests' own packages are installed while the compiler runs.
test: $(ENVS)/main/run.installed
	@$(MAKE) --no-print-directory --jobs=2 build $(ENVS)/main/test.installed
	$(BIN)/python -m pytest -q $(PARALLEL) --ignore=tests/peers

# The peers' recorded answers are kept outside the repository. CONFORMANCE names their folder.
CONFORMANCE ?= conformance
ifneq ($(wildcard $(CONFORMANCE)/check.py),)
conformance: build $(ENVS)/main/test.installed
	$(BIN)/python $(CONFORMANCE)/check.py
	$(BIN)/python $(CONFORMANCE)/check.py torch-save deepspeed orbax megatron
else
conformance:
	@echo "The conformance check did not run: there is no folder $(CONFORMANCE). Name another with CONFORMANCE=."
endif

test-openmpi: build $(ENVS)/openmpi/openmpi.installed
	$(ENVS)/openmpi/bin/python -m pytest -q tests/mpi

# The soak, transfers above 2 GiB (which need 8 GB of memory), 16 ranks, and every mix of nodes, on both MPIs.
test-slow: build $(ENVS)/main/test.installed $(ENVS)/openmpi/openmpi.installed
	$(BIN)/python -m pytest -q -m slow --ignore=tests/peers
	$(ENVS)/openmpi/bin/python -m pytest -q -m slow tests/mpi

# A real S3 server, and rclone to measure beside. Without them, their tests are skipped.
servers:
ifneq ($(shell command -v micromamba),)
	@test -x $(ENVS)/servers/bin/weed || micromamba create --quiet --yes --prefix $(ENVS)/servers -c conda-forge seaweedfs rclone
else
	@echo "SeaweedFS and rclone are not installed, since there is no micromamba. Put weed and rclone on PATH to use them."
endif

test-peers: build servers $(ENVS)/peers/peers.installed $(ENVS)/mindspore/mindspore.installed
	$(ENVS)/peers/bin/python -m pytest -q tests/peers --ignore=tests/peers/mindspore --ignore=tests/peers/test_seaweedfs.py
	$(ENVS)/peers/bin/python -m pytest -q -rs -m '' tests/peers/test_seaweedfs.py
	$(ENVS)/mindspore/bin/python -m pytest -q tests/peers/mindspore

# CuPy, CUDA tensors and NCCL. It needs a driver for CUDA 13, and for NCCL two GPUs.
test-gpu: build $(ENVS)/gpu/gpu.installed
	$(ENVS)/gpu/bin/python -m pytest -q -rs tests/gpu/test_gpu.py

# Build a wheel from the sdist for each of PYTHONS, and use it outside the checkout. FROM_SOURCE=1 also installs from the
# sdist and from a git URL, which compiles twice more: make test-install PYTHONS="python3.10 python3.14" FROM_SOURCE=1
test-install: export LAYOUTMATH_TEST_PYTHONS = $(PYTHONS)
test-install: $(ENVS)/release/release.installed
	$(ENVS)/release/bin/python -m pytest -q -rs $(if $(FROM_SOURCE),-m '') tests/release/test_build.py tests/release/test_install.py

# Ranks in network namespaces of their own, with both MPIs. It needs Linux and root, and skips without them.
test-network: build $(ENVS)/main/test.installed $(ENVS)/openmpi/openmpi.installed
	$(BIN)/python -m pytest -q -rs tests/release/test_network.py
	$(ENVS)/openmpi/bin/python -m pytest -q -rs tests/release/test_network.py

# The next three take TESTS, pytest's arguments, to run a part of the suite: make sanitize TESTS=tests/core
TESTS ?= --ignore=tests/peers

# Only the Hypothesis properties, on fresh random cases and thirty times as many.
test-long: build $(ENVS)/main/test.installed
	$(BIN)/python -m pytest -q --timeout=0 -m hypothesis --hypothesis-profile=long $(TESTS)

# An instrumented copy of the checkout, with Cython's bounds checks on. It needs GCC, and leaves the usual binaries alone.
COPIED := $(wildcard layoutmath layoutmath_command.py tools tests docs examples bench .ci .github Makefile README.md LICENSE pyproject.toml setup.py)
define build_copy
	mkdir -p build/$@ && cd build/$@ && rm -rf $(COPIED)
	tar cf - --exclude='*.so' --exclude=__pycache__ $(COPIED) | tar xf - -C build/$@
	cd build/$@ && LAYOUTMATH_DEBUG=1 CFLAGS="$(1)" $(BIN)/python setup.py --quiet build_ext --inplace
endef
sanitize coverage: export PYTHONPATH = $(CURDIR)/build/$@

# Python's own flags make signed overflow wrap, which would hide it. Python also never frees all that it allocates.
SANITIZERS := -O1 -g1 -fno-wrapv -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(ENVS)/main/run.installed $(ENVS)/main/test.installed
	$(call build_copy,$(SANITIZERS))
	cd build/$@ && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" PYTHONMALLOC=malloc \
	    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
	    $(BIN)/python -m pytest -q --timeout=0 --capture=sys -W error::pytest.PytestUnraisableExceptionWarning $(TESTS)

# It fails if less than this percentage of all lines ran. For a part of the suite, pass COVERAGE_FLOOR=0.
COVERAGE_FLOOR ?= 90
coverage: $(ENVS)/main/run.installed $(ENVS)/main/test.installed
	$(call build_copy,-O0 -g0 --coverage -fprofile-update=atomic)
	cd build/$@ && find . \( -name '*.gcda' -o -name '.coverage*' \) -delete
	cd build/$@ && $(BIN)/coverage run -m pytest -q $(PARALLEL) --timeout=0 $(TESTS)
	cd build/$@ && $(BIN)/coverage combine --quiet && $(BIN)/python tests/line_coverage.py $(COVERAGE_FLOOR)

# The C kernels on an emulated ARM CPU. On Debian: apt-get install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
test-aarch64:
	mkdir -p build
	aarch64-linux-gnu-gcc -O3 -ffp-contract=off -static -pthread -I. tests/core/kernels_selftest.c -lm -o build/selftest-aarch64
	qemu-aarch64 build/selftest-aarch64

# The quick checks, which need nothing compiled. `make hooks` has git run them before each commit.
# actionlint is a Go program, which conda-forge has too.
style: $(ENVS)/main/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(shell find layoutmath examples -name '*.pyx' -o -name '*.pxd')
	@if command -v actionlint; then actionlint; else echo "The workflow was not checked: actionlint is not on the PATH."; fi

hooks: $(ENVS)/main/lint.installed
	$(BIN)/pre-commit install

lint: style build
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file pyproject.toml --allowlist tools/stubtest-allowlist.txt --concise \
	    $(subst /,.,$(basename $(shell find layoutmath -name '*.pyx')))

docs: build $(ENVS)/main/docs.installed
	$(BIN)/mkdocs build

# Each file runs where its peer is installed. The figures beside MPI's own calls are taken on all three MPIs.
BENCH_WITH_MINDSPORE := bench/test_tensor_maps.py bench/test_checkpoint_mindspore.py
BENCH_WITH_EACH_MPI := bench/test_mpi.py bench/test_mpi_layouts.py bench/test_mpi_network.py bench/test_mpi_new_shapes.py
BENCH := -m pytest -q --timeout=0 --benchmark-columns=min --disable-warnings
bench: build servers $(ENVS)/main/test.installed $(foreach name,peers openmpi intelmpi mindspore,$(ENVS)/$(name)/$(name).installed)
	rm -f build/bench.jsonl
	$(ENVS)/peers/bin/python $(BENCH) $(filter-out $(BENCH_WITH_MINDSPORE),$(sort $(wildcard bench/test_*.py)))
	$(ENVS)/openmpi/bin/python $(BENCH) $(BENCH_WITH_EACH_MPI)
	$(ENVS)/intelmpi/bin/python $(BENCH) $(BENCH_WITH_EACH_MPI)
	$(ENVS)/mindspore/bin/python $(BENCH) $(BENCH_WITH_MINDSPORE)
	$(BIN)/python bench/page.py

clean:
	rm -rf build dist site
	find layoutmath -name '*.so' -delete

$(ENVS)/%/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1" "tomli; python_version < '3.11'"

# .venv/ENV/GROUP.installed: a dependency group of pyproject.toml, in that environment, with the package's requirements
# and these extras. Compiling every module that is installed would take longer than compiling those that are imported.
EXTRAS_run := mpich build-system
EXTRAS_test := orbax pictures relabel s3
EXTRAS_lint := pictures s3
EXTRAS_release := build-system
EXTRAS_openmpi := mpi relabel
EXTRAS_intelmpi := mpi
EXTRAS_gpu := mpich
EXTRAS_peers := mpich s3
.SECONDEXPANSION:
$(ENVS)/%.installed: pyproject.toml | $$(@D)/pyvenv.cfg
	$(@D)/bin/python tools/requirements.py $(EXTRAS_$(*F)) > $(@D)/$(*F).txt
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $(@D)/$(*F).txt --group $(*F)
	@touch $@
