// Compares lists of ids a vector at a time.
#pragma once

#include "cpu/simd.h"

namespace jsegment {

constexpr int kIdLanes = kLanes<int32_t>;
using Ints = Vector<int32_t, kIdLanes>;
using Unsigned = Vector<uint32_t, kIdLanes>;
static_assert(kIdLanes <= kAhead, "whole vectors are read and written past a list's end");

JSEGMENT_INLINE Ints ints(const int32_t* list) { return load<int32_t, kIdLanes>(list); }

// Bit i is set if a[i] < b[i].
template <class V>
JSEGMENT_INLINE unsigned below(V a, V b) {
#if defined(__AVX512F__)
  return std::is_same_v<V, Ints> ? _mm512_cmplt_epi32_mask((__m512i)a, (__m512i)b)
                                 : _mm512_cmplt_epu32_mask((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(a < b));
#elif defined(__SSE2__)
  return _mm_movemask_ps((__m128)(a < b));
#else
  const Ints bits = (a < b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

}  // namespace jsegment
