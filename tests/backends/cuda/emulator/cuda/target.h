// Takes the place of kernels/cuda/target.h, and of what CUDA has built in.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstring>

#include "cuda/arguments.h"
#include "warp.h"

#define JSEGMENT_DEVICE inline
#define JSEGMENT_UNROLL
#define JSEGMENT_KERNEL(name)                                                     \
  void name(const Arguments& arguments);                                          \
  const bool name##_added =                                                       \
      emulator::add_kernel(#name, int(kTotalType), int(kProbeType), start<name>); \
  void name(const Arguments& arguments)

namespace jsegment::cuda {

using emulator::blockIdx;
using emulator::gridDim;
using emulator::threadIdx;

constexpr Type kTotalType = Type::TOTAL, kProbeType = Type::PROBE;

inline const Config* current_config;
inline const Config& config() { return *current_config; }

template <void kernel(const Arguments&)>
void start(const void* config, const void* arguments) {
  current_config = static_cast<const Config*>(config);
  kernel(*static_cast<const Arguments*>(arguments));
}

// The build traps on a misaligned access, as a GPU does.
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float values[4];
};

// Rounds to nearest even, into a 16-bit float with so many bits of mantissa.
inline uint16_t narrow(float value, int mantissa) {
  const int bias = (1 << (14 - mantissa)) - 1, infinity = (2 * bias + 1) << mantissa;
  const int sign = signbit(value) ? 0x8000 : 0;
  if (!isfinite(value)) return isnan(value) ? 0x7fff : sign | infinity;
  const int exponent = std::max(ilogb(value), 1 - bias);
  const int units = nearbyint(ldexp(double(fabs(value)), mantissa - exponent));
  return sign | std::min(((exponent + bias - 1) << mantissa) + units, infinity);
}

inline uint16_t to_half(float value) { return narrow(value, 10); }
inline uint16_t to_bfloat16(float value) { return narrow(value, 7); }

inline float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, units = bits & 1023;
  const float size = exponent == 31 ? (units ? NAN : INFINITY)
                     : exponent     ? ldexp(1024 + units, exponent - 25)
                                    : ldexp(units, -24);
  return bits >> 15 ? -size : size;
}

template <class T>
T from_lane(T value, int source, int line) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, emulator::exchange(bits, line) + source, sizeof value);
  return value;
}

// The kernels always name every lane, so the masks are not read.
template <class T>
T __shfl_sync(unsigned, T value, int source, int line = __builtin_LINE()) {
  return from_lane(value, source % kWarp, line);
}

template <class T>
T __shfl_up_sync(unsigned, T value, int distance, int line = __builtin_LINE()) {
  const int lane = threadIdx.x % kWarp;
  return from_lane(value, lane >= distance ? lane - distance : lane, line);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int flipped, int line = __builtin_LINE()) {
  return from_lane(value, (threadIdx.x % kWarp) ^ flipped, line);
}

inline unsigned __ballot_sync(unsigned, int vote, int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::exchange(vote != 0, line);
  unsigned bits = 0;
  for (int i = 0; i < kWarp; ++i) bits |= votes[i] << i;
  return bits;
}

inline bool __any_sync(unsigned mask, int vote, int line = __builtin_LINE()) {
  return __ballot_sync(mask, vote, line);
}

inline unsigned __reduce_min_sync(unsigned, unsigned value, int line = __builtin_LINE()) {
  const uint64_t* values = emulator::exchange(value, line);
  return *std::min_element(values, values + kWarp);
}

// Only one lane runs at a time.
template <class T>
void atomicAdd(T* to, T value) {
  if constexpr (std::is_integral_v<T>) {
    __builtin_add_overflow(*to, value, to);
  } else {
    *to += value;
  }
}

template <class T>
void atomicMax(T* to, T value) {
  *to = std::max(*to, value);
}

template <class T>
void atomicMin(T* to, T value) {
  *to = std::min(*to, value);
}

template <class T>
T atomicCAS(T* to, T expected, T value) {
  const T seen = *to;
  if (seen == expected) *to = value;
  return seen;
}

inline void atomic_add_four(float* to, const float* values) {
  for (int i = 0; i < 4; ++i) reinterpret_cast<float4*>(to)->values[i] += values[i];
}

}  // namespace jsegment::cuda
