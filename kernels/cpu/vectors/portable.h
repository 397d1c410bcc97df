// Vectors, and each operation that an instruction set may do better. Its file then overloads that.
//
// That file also defines:
//   kVectorBytes, kRegisters  The size of a vector register, and how many there are.
//   kSpecialises              Whether loops that only add speed are worth their time to compile.
//   kHasMasks, kHasPermute    Whether load_masked and store_masked exist, and `permute` is quick.
//   kFusesProducts            Whether add_product rounds once.
//   load_blocks(address)      A vector of floats whose i-th 16 bytes are those at address(i).
#pragma once

#include <cstring>

#include "cpu/vectors/unroll.h"

namespace jsegment {

template <class E, int N>
struct VectorOf {
  typedef E type __attribute__((vector_size(N * sizeof(E))));
};
template <class E, int N>
using Vector = typename VectorOf<E, N>::type;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(std::declval<V>()[0]);
// As many lanes as V has, of another type.
template <class E, class V>
using Like = Vector<E, kLanesOf<V>>;

template <class To, class From>
JSEGMENT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class E>
JSEGMENT_INLINE V splat(E value) {
  return value - V{};  // Unlike adding zero, this keeps the sign of -0.
}

template <class V>
JSEGMENT_INLINE Like<uint32_t, V> zero_extend(V narrow) {
  return __builtin_convertvector(narrow, Like<uint32_t, V>);
}

template <class F>
JSEGMENT_INLINE Like<double, F> to_double(F values) {
  return __builtin_convertvector(values, Like<double, F>);
}

// From the bits of float16.
template <class H>
JSEGMENT_INLINE Like<float, H> widen_half(H bits) {
  using F = Like<float, H>;
  using U = Like<uint32_t, H>;
  const U wide = zero_extend(bits);
  const U size = wide & 0x7fff;
  const U normal = (size << 13) + (size >= 0x7c00 ? splat<U>(224u << 23) : splat<U>(112u << 23));
  // Through an integer, because XLA's threads read subnormal floats as zero.
  const F subnormal = __builtin_convertvector((Like<int32_t, H>)size, F) * 0x1p-24f;
  return (F)((size < 0x400 ? (U)subnormal : normal) | (wide & 0x8000) << 16);
}

template <class F>
JSEGMENT_INLINE Like<uint16_t, F> narrow_to_half(F value) {
  using U = Like<uint32_t, F>;
  const U size = (U)value & 0x7fffffff;
  const U normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Floats from 0.5 up are 2^-24 apart, as are float16's subnormals: the addition rounds.
  const U subnormal = (U)((F)size + 0.5f) & 0x7ff;
  const U beyond = size > 0x7f800000 ? splat<U>(0x7e00u) : splat<U>(0x7c00u);
  const U result = size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(result | ((U)value >> 16 & 0x8000), Like<uint16_t, F>);
}

// sum + x * y, rounded once where the processor can. The build forbids contraction, so this is for
// loops that every element of a result meets alike.
template <class V>
JSEGMENT_INLINE V add_product(V sum, V x, V y) {
  return sum + x * y;
}

// Bit i is set if a[i] < b[i].
template <class V>
JSEGMENT_INLINE unsigned below(V a, V b) {
  unsigned mask = 0;
  unrolled<kLanesOf<V>>([&](int i) JSEGMENT_LAMBDA { mask |= unsigned{a[i] < b[i]} << i; });
  return mask;
}

// Writes the lanes that `mask` picks to the front of a whole vector at `to`.
template <class V>
JSEGMENT_INLINE void compress(int32_t* to, V values, unsigned mask) {
  for (int lane = 0; lane < kLanesOf<V>; ++lane) {
    *to = values[lane];
    to += mask >> lane & 1;
  }
}

// Lane i becomes values[lanes[i]].
template <class V>
JSEGMENT_INLINE V permute(V values, V lanes) {
  V picked{};
  unrolled<kLanesOf<V>>([&](int i) JSEGMENT_LAMBDA { picked[i] = values[lanes[i]]; });
  return picked;
}

// Only the lanes of the mask, of 4 or 8, touch memory. The others are read as 0.
template <int N>
Vector<float, N> load_masked(const float* from, uint8_t mask);
template <int N>
void store_masked(float* to, uint8_t mask, Vector<float, N> value);

// Keeps the compiler from loading a vector again for its second use.
template <class V>
JSEGMENT_INLINE void pin(V&) {}

}  // namespace jsegment
