// All that differs between a GPU and the emulator in tests/backends/cuda, which has its own
// version.
//
// Here config() is a constant, so every branch on it folds and every loop over a Shape unrolls.
// The emulator makes it a variable, and runs any specialisation without compiling again.
#pragma once

#include "cuda/arguments.h"

#define JSEGMENT_KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(kBlockWarps* kWarp) name(const Arguments arguments)
#define JSEGMENT_DEVICE __device__ __forceinline__
#define JSEGMENT_UNROLL _Pragma("unroll")

namespace jsegment::cuda {

JSEGMENT_DEVICE constexpr Config config() { return {JSEGMENT_CONFIG}; }

constexpr Type kTotalType = config().total_type();
constexpr Type kProbeType = config().probe_type();

JSEGMENT_DEVICE float from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

JSEGMENT_DEVICE uint16_t to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

JSEGMENT_DEVICE uint16_t to_bfloat16(float value) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Unlike fmaxf and fminf, these keep a NaN.
JSEGMENT_DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JSEGMENT_DEVICE float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JSEGMENT_DEVICE void atomic_add_four(float* to, const float* values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(to), float4{values[0], values[1], values[2], values[3]});
#else
  JSEGMENT_UNROLL
  for (int i = 0; i < 4; ++i) atomicAdd(to + i, values[i]);
#endif
}

}  // namespace jsegment::cuda
