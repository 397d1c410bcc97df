PYTHON ?= python3
VENV ?= .venv
# What to install: the checkout, or the path of a wheel. More requirements may follow it.
INSTALL ?= -e .
BIN = $(VENV)/bin
KERNEL_SOURCES = $(shell find kernels -name '*.h' -o -name '*.cc' -o -name CMakeLists.txt)
CXX_SOURCES = $(shell find kernels tests -name '*.h' -o -name '*.cc')

.PHONY: demo test lint format docs bench bench-published gpu gpu-programs limits wheel check-packages clean
.PHONY: test-arm sanitize sanitize-tapes sanitize-memory sanitize-threads

demo: $(VENV)/.jsegment $(VENV)/.group-demo
	@$(BIN)/python -m jsegment
	@$(BIN)/python -m examples.mutag
	@$(BIN)/python -m benchmarks --brief

test: $(VENV)/.jsegment $(VENV)/.group-test
	$(BIN)/python -m jsegment
	@$(BIN)/python -m jsegment | grep '^cpu: native' >/dev/null || { echo "The kernels are missing."; exit 1; }
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.jsegment $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.group-lint
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_SOURCES)

docs: $(VENV)/.group-docs
	$(BIN)/mkdocs build --strict

BENCH = --write docs
bench: $(VENV)/.jsegment $(VENV)/.group-bench
	$(BIN)/python -m benchmarks $(BENCH)
	$(BIN)/python -m benchmarks.gpu.ops --write docs

# These packages need an older JAX, so they have their own environment.
bench-published:
	$(MAKE) VENV=.venv-published .venv-published/.group-published .venv-published/.jsegment
	.venv-published/bin/python -m benchmarks.ecosystem $(BENCH)

# It uses no network, so $(PYTHON) must already have JAX for CUDA. See docs/developing-gpu.md.
GPU_OUT ?= build
gpu:
	$(PYTHON) -m benchmarks.gpu --report $(GPU_OUT)/gpu-report.md $(GPU)

# XLA's CUDA plugin compiles with no GPU, but it must match jaxlib, so it has its own environment.
gpu-programs:
	$(MAKE) VENV=.venv-programs .venv-programs/.group-programs
	PATH="$$(echo $(CURDIR)/.venv-programs/lib/*/site-packages/nvidia/cu13/bin):$$PATH" \
		JAX_PLATFORMS=cpu .venv-programs/bin/python -m benchmarks.programs

limits: $(VENV)/.jsegment
	$(BIN)/python -m benchmarks.limits --write docs

# Needs GCC on Linux.
sanitize: sanitize-tapes sanitize-threads sanitize-memory

# Python is not built with ASan, so its runtime is preloaded, with the C++ runtime whose exceptions
# it intercepts. The test group brings JAX, and the ordinary kernels are not needed.
SANITIZED = PYTHONPATH=build/sanitize ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(BIN)/python
SANITIZED_TESTS = $(SANITIZED) -m pytest -q --capture=sys --hypothesis-profile=short

sanitize-memory: $(VENV)/.group-test
	$(BIN)/pip install -q --no-deps --upgrade --target build/sanitize . \
		-C cmake.define.JSEGMENT_SANITIZE=ON -C install.strip=false
	$(SANITIZED) -m tests.kernels.is_sanitized
	for isa in avx512 avx2 baseline; do \
		JSEGMENT_CPU_ISA=$$isa $(SANITIZED_TESTS) tests/ops/test_properties.py -k native || exit 1; done
	$(SANITIZED_TESTS) tests/backends/routes tests/ops/test_masks.py tests/programs/test_tapes.py
	$(SANITIZED_TESTS) tests/ops/test_layers.py tests/ops/test_selection.py \
		-k '(tiles or forged or top_k or threads or dense) and not xla'
	$(SANITIZED_TESTS) tests/backends/test_kernels.py tests/backends/test_kernel_values.py -k 'malformed or overflows'
	$(SANITIZED_TESTS) tests/backends/cuda/test_results.py -k emulated

XSIMD = -isystem $$($(BIN)/python -c "import pythran; print(*pythran.__path__)")

sanitize-tapes: $(VENV)/.group-sanitize
	@mkdir -p build
	$(CXX) -std=c++17 -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -pthread -fwrapv \
		-Wno-psabi -march=native -Ikernels $(XSIMD) tests/kernels/tapes.cc kernels/cpu/tapes/*.cc \
		-o build/tapes
	JSEGMENT_POISON_SCRATCH=1 build/tapes

# Programs of their own, since TSan cannot see how XLA's threads synchronise. Some loops need
# this processor's vectors.
TSAN = $(CXX) -std=c++17 -O0 -g1 -fsanitize=thread -pthread -ffp-contract=off -fwrapv -Wno-psabi \
	-march=native -Ikernels $(XSIMD)
TSAN_OBJECTS = $(patsubst kernels/cpu/%.cc,build/tsan/%.o, \
	$(filter-out %handlers.cc,$(wildcard kernels/cpu/*/*.cc)))

TSAN_PROGRAMS = $(addprefix build/tsan/test-,pool races tapes)

sanitize-threads: $(TSAN_PROGRAMS)
	for program in $^; do TSAN_OPTIONS=halt_on_error=1 $$program || exit 1; done

build/tsan/%.o: kernels/cpu/%.cc kernels/call.h $(wildcard kernels/cpu/*.h kernels/cpu/*/*.h) \
		| $(VENV)/.group-sanitize
	@mkdir -p $(@D)
	$(TSAN) -c $< -o $@

$(TSAN_PROGRAMS): build/tsan/test-%: tests/kernels/%.cc tests/kernels/threads.h $(TSAN_OBJECTS)
	$(TSAN) $(filter-out %.h,$^) -o $@

# Needs Debian's g++-aarch64-linux-gnu and qemu-user, and micromamba.
test-arm: $(VENV)/.group-test
	PYTHON=$(BIN)/python tests/arm.sh

# The wheel is built from the sdist, so this checks that too.
wheel: $(VENV)/.group-build
	rm -rf dist
	$(BIN)/python -m build --quiet

check-packages: wheel
	PYTHON=$(PYTHON) tests/packages.sh

clean:
	rm -rf .venv* build dist site

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q 'pip>=25.1'

$(VENV)/.jsegment: pyproject.toml $(KERNEL_SOURCES) | $(BIN)/python
	@echo "Installing jsegment. To build the kernels takes a few minutes."
	$(BIN)/pip install -q $(INSTALL)
	@touch $@

$(VENV)/.group-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --group $*
	@touch $@
