// Compares lists of ids a vector at a time.
#pragma once

#include "cpu/simd.h"

namespace jsegment {

constexpr int kIdLanes = kLanes<int32_t>;
using Ints = Vector<int32_t, kIdLanes>;
using Unsigned = Vector<uint32_t, kIdLanes>;
static_assert(kIdLanes <= kAhead && kPiece < kAhead,
              "whole vectors are read and written past a list's end");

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

// Reads sorted edges kPiece at a time.
struct Piece {
  // A bit for each edge, and for the one after them: whether its group is past the one before it.
  unsigned starts = 0;

  // Returns whether none of those groups decreases, and every row in `list` is one of `rows`.
  JSEGMENT_INLINE bool read(const int32_t* groups, const int32_t* list, uint32_t rows) {
    unsigned faults = 0;
    starts >>= kPiece;
    unrolled<kPiece / kIdLanes>([&](int k) JSEGMENT_LAMBDA {
      const int i = k * kIdLanes;
      const Ints own = ints(groups + i), next = ints(groups + i + 1);
      starts |= below(own, next) << (i + 1);
      faults |= below(next, own) | below(splat<Unsigned>(rows - 1), (Unsigned)ints(list + i));
    });
    return !faults;
  }

  // Whether at most so many runs start.
  JSEGMENT_INLINE bool fits(int64_t runs) const {
    return runs > kPiece || __builtin_popcount(starts) <= runs;
  }
};

}  // namespace jsegment
