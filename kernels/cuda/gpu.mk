# `make gpu` tests and benchmarks the CUDA kernels. It uses no network, so $(PYTHON) must already
# have JAX for CUDA, scikit-build-core, pytest and hypothesis. Each step is a target of its own,
# and writes $(GPU_OUT)/<step>.log.
GPU_OUT ?= build/gpu
GPU_SITE ?= build/gpu-site
# A step that runs longer is stopped, and fails.
GPU_STEP_SECONDS ?= 570
# How many steps each run of the whole suite is cut into, and which tests it has.
GPU_PARTS ?= 4
GPU_TESTS ?=
GPU_WORKERS ?= $(shell $(PYTHON) -c 'import xdist' 2>/dev/null && echo -n auto --maxprocesses 8)
COMPUTE_SANITIZER ?= compute-sanitizer

GPU_SHIPPED := $(addprefix gpu-shipped-,$(shell seq $(GPU_PARTS)))
GPU_KERNELS := $(addprefix gpu-kernels-,$(shell seq $(GPU_PARTS)))
GPU_SANITIZERS := gpu-memcheck gpu-synccheck
GPU_CLIFFS := gpu-cliffs-sorted gpu-cliffs-unsorted
GPU_ALL := gpu-check gpu-test $(GPU_SANITIZERS) gpu-bench $(GPU_SHIPPED) $(GPU_KERNELS) $(GPU_CLIFFS)
GPU_STEPS ?= $(GPU_ALL)

# The Python sources come from the checkout, and the libraries from $(GPU_SITE).
GPU_RUN = PYTHONPATH="$(abspath $(GPU_SITE))$${PYTHONPATH:+:$$PYTHONPATH}" \
	XLA_PYTHON_CLIENT_PREALLOCATE=false timeout --verbose --kill-after 10 $(GPU_STEP_SECONDS)
GPU_LOG = 2>&1 | tee "$(GPU_OUT)/$@.log"
GPU_PYTEST = $(PYTHON) -m pytest -q -rfEs -p no:cacheprovider
GPU_SUITE = JAX_DEFAULT_MATMUL_PRECISION=highest $(GPU_RUN) $(GPU_PYTEST) $(GPU_WORKERS) \
	--ignore tests/backends/cuda --part $*/$(GPU_PARTS) $(GPU_TESTS)
GPU_BENCH = $(GPU_RUN) $(PYTHON) -m benchmarks.gpu --write "$(GPU_OUT)/$@"
# XLA's default allocator would hide an overrun inside its pool. A jaxlib that refuses `address`
# has the same allocator, with no pool, as `platform`.
GPU_ALLOCATOR = $(shell XLA_PYTHON_CLIENT_ALLOCATOR=address $(PYTHON) -c \
	'from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options; options()' \
	2>&1 | grep -q 'ValueError: XLA_PYTHON_CLIENT_ALLOCATOR' && echo platform || echo address)

# GPU_EMULATE=1 rehearses the steps with no GPU: on the emulator, with no sanitizer, and with the
# benchmarks at tiny sizes on the CPU.
ifeq ($(GPU_EMULATE),1)
GPU_CHECK = $(GPU_PYTEST) -rP tests/backends/cuda/test_check.py -k the_kernels_pass
GPU_SUITE += -p tests.backends.cuda.plugin --emulate
GPU_BENCH += --dry-run
GPU_DEVICE = emulated
else
GPU_CHECK = $(PYTHON) -m jsegment --check-gpu
# The plugin refuses to start with no GPU, where tests would skip and count as a pass.
GPU_PYTEST += -p tests.backends.cuda.plugin
GPU_SANITIZER = $(COMPUTE_SANITIZER) --tool $* --error-exitcode 1 --report-api-errors no
GPU_BENCH += --need-gpu
GPU_DEVICE = real
endif

.PHONY: gpu gpu-build $(GPU_ALL)
# A step's status must outlive the pipe into its log.
$(GPU_ALL) $(GPU_SITE)/.built: SHELL := bash
$(GPU_ALL) $(GPU_SITE)/.built: .SHELLFLAGS := -o pipefail -c

gpu:
ifneq ($(GPU_EMULATE),1)
	@nvidia-smi -L || { echo "make gpu needs an NVIDIA GPU and its driver."; exit 1; }
endif
	$(MAKE) -j1 --keep-going $(GPU_STEPS)

gpu-build: $(GPU_SITE)/.built
	@mkdir -p "$(GPU_OUT)"

$(GPU_SITE)/.built: pyproject.toml $(KERNEL_SOURCES)
	@mkdir -p "$(GPU_OUT)"
	$(GPU_RUN) $(PYTHON) -m pip install --no-index --no-build-isolation --no-deps --upgrade \
		--target "$(GPU_SITE)" . 2>&1 | tee "$(GPU_OUT)/gpu-build.log"
	@test -f "$(GPU_SITE)/jsegment/_lib/libgpu_cuda.so" || \
		{ echo "The kernels were not built: they need Linux, and GCC or Clang."; exit 1; }
	@touch $@

gpu-check: gpu-build
	$(GPU_RUN) $(GPU_CHECK) $(GPU_LOG)

# In one process, since a test there takes 10 GB. The emulator's tests need no GPU.
gpu-test: gpu-build
	$(GPU_RUN) $(GPU_PYTEST) tests/backends/cuda/test_hardware.py tests/backends/cuda/test_results.py \
		-k '$(GPU_DEVICE) or test_hardware' $(GPU_LOG)

$(GPU_SANITIZERS): gpu-%: gpu-build
	XLA_PYTHON_CLIENT_ALLOCATOR=$(GPU_ALLOCATOR) $(GPU_RUN) $(GPU_SANITIZER) \
		$(GPU_PYTEST) tests/backends/cuda/test_results.py -k $(GPU_DEVICE) $(GPU_LOG)

$(GPU_SHIPPED): gpu-shipped-%: gpu-build
	$(GPU_SUITE) $(GPU_LOG)

$(GPU_KERNELS): gpu-kernels-%: gpu-build
	$(GPU_SUITE) --kernels $(GPU_LOG)

gpu-bench: gpu-build
	$(GPU_BENCH) --only '^Main' $(GPU_LOG)

$(GPU_CLIFFS): gpu-cliffs-%: gpu-build
	$(GPU_BENCH) --only '^No cliffs: $*' $(GPU_LOG)
