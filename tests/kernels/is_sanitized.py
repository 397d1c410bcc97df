"""Fails unless the kernels that load have ASan, so that `make sanitize` cannot pass by skipping."""

from jsegment._backends import cpu, native

if __name__ == "__main__":
    for name in (f"cpu_{cpu.load()}", "gpu_cuda"):
        assert hasattr(native.load_library(name), "__asan_init"), f"lib{name}.so has no ASan"
