// Gives each lane of a row's vectors the weight of its own head.
#pragma once

#include "cpu/vectors/simd.h"

namespace jsegment {

// Weights past an edge's last that may be read.
constexpr int kWeightsAhead = kLanes<float>;
static_assert(kWeightsAhead <= kSlack);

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
    if constexpr (kHasPermute && std::is_same_v<A, float>)
      return (V)permute((Vector<int32_t, N>)load<A, N>(weights), load<int32_t, N>(heads));
    V lanes{};
    unrolled<N>([&](int lane) JSEGMENT_LAMBDA { lanes[lane] = weights[heads[lane]]; });
    return lanes;
  }

  int64_t first_[K];
  alignas(64) int32_t heads_[K][N];  // Of each lane, from the vector's first on.
  bool mixed_ = false;
};

}  // namespace jsegment
