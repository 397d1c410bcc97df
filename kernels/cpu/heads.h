// Gives each lane of a row's vectors the weight of its own head.
#pragma once

#include "cpu/simd.h"

namespace jsegment {

// Weights past an edge's last that may be read.
constexpr int kWeightsAhead = 8;
// A vector starts where a head of two columns does, so it spans no more of them than fit in it.
static_assert(kLanes<float> / kNarrowestHead <= kWeightsAhead && kWeightsAhead <= kAhead);

// For K vectors of a row, of N columns each, which is at least 16 bytes.
template <class A, int N, int K>
class HeadWeights {
 public:
  using V = Vector<A, N>;

  // Vector k starts at `column`, and a head has `span` columns.
  JSEGMENT_INLINE void place(int k, int column, int span) {
    first_[k] = column / span;
    for (int lane = 0, head = 0, at = column % span; lane < N; ++lane) {
      heads_[k][lane] = head;
      mixed_ |= head;
      if (++at == span) at = 0, ++head;
    }
  }

  // Calls body(k, weights) for each vector.
  template <class Body>
  JSEGMENT_INLINE void for_vectors(const A* weights, const Body& body) const {
    if (mixed_) {
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { body(k, spread(weights + first_[k], heads_[k])); });
    } else {
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { body(k, splat<V>(weights[first_[k]])); });
    }
  }

 private:
  static JSEGMENT_INLINE V spread(const A* weights, const int32_t* heads) {
    [[maybe_unused]] constexpr bool kSingle = std::is_same_v<A, float>;
#ifdef __AVX512F__
    if constexpr (kSingle && N == 16) {
      return _mm512_permutexvar_ps(_mm512_loadu_si512(heads),
                                   _mm512_castps256_ps512(_mm256_loadu_ps(weights)));
    } else if constexpr (!kSingle && N == 8) {
      return _mm512_permutexvar_pd(_mm512_cvtepi32_epi64(_mm256_loadu_si256((const __m256i*)heads)),
                                   _mm512_castpd256_pd512(_mm256_loadu_pd(weights)));
    }
#endif
#ifdef __AVX2__
    if constexpr (kSingle && N == 8) {
      return _mm256_permutevar8x32_ps(_mm256_loadu_ps(weights),
                                      _mm256_loadu_si256((const __m256i*)heads));
    } else if constexpr (kSingle && N == 4) {
      return _mm_permutevar_ps(_mm_loadu_ps(weights), _mm_loadu_si128((const __m128i*)heads));
    }
#endif
    V lanes{};
    unrolled<N>([&](int lane) JSEGMENT_LAMBDA { lanes[lane] = weights[heads[lane]]; });
    return lanes;
  }

  int64_t first_[K];
  alignas(64) int32_t heads_[K][N];  // Of each lane, from the vector's first on.
  bool mixed_ = false;
};

}  // namespace jsegment
