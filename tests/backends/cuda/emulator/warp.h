// Runs a launch on the host, with each lane of a warp as a fiber.
#pragma once

#include <cstdint>
#include <string>

namespace emulator {

struct Index {
  unsigned x, y;
};

using Kernel = void (*)(const void* config, const void* arguments);

// Each build of kernels.cc adds its kernels, under the types that it computes in.
bool add_kernel(const char* name, int total_type, int probe_type, Kernel kernel);

// Runs the warps in an order that `seed` shuffles. Returns what went wrong, if anything.
std::string launch(Kernel kernel, const void* config, const void* arguments, Index grid,
                   unsigned threads, unsigned seed);

// Waits until every lane has called it from the same line, and gives the values of all 32.
const uint64_t* exchange(uint64_t value, int line);

extern Index threadIdx, blockIdx, gridDim;

}  // namespace emulator
