// Compares and filters lists of ids a vector at a time.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/edges.h"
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

JSEGMENT_INLINE unsigned within(Ints values, Range range) {
  return below((Unsigned)values - static_cast<uint32_t>(range.begin),
               splat<Unsigned>(static_cast<uint32_t>(range.size())));
}

JSEGMENT_INLINE unsigned first_lanes(int count) { return (1u << std::min(count, kIdLanes)) - 1; }

// Writes the lanes that `mask` picks to the front of a whole vector at `to`.
JSEGMENT_INLINE void compress(int32_t* to, Ints values, unsigned mask) {
#ifdef __AVX512F__
  _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(mask, (__m512i)values));
#elif defined(__AVX2__)
  static constexpr auto kPicks = [] {
    std::array<uint64_t, 256> picks{};  // A byte for each picked lane.
    for (int bits = 0; bits < 256; ++bits) {
      for (int lane = 7; lane >= 0; --lane) {
        if (bits >> lane & 1) picks[bits] = picks[bits] << 8 | lane;
      }
    }
    return picks;
  }();
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&kPicks[mask]));
  store<int32_t, kIdLanes>(to, (Ints)_mm256_permutevar8x32_epi32((__m256i)values, lanes));
#else
  for (int lane = 0; lane < kIdLanes; ++lane) {
    *to = values[lane];
    to += mask >> lane & 1;
  }
#endif
}

}  // namespace jsegment
