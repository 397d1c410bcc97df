// Adds the lanes of several vectors at once, so that the sums fill a vector.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/vectors/simd.h"

namespace jsegment {

// Adds the lanes of two vectors in pairs. Between them they hold the parts of kCount sums.
template <int kCount, class V, size_t... kLane>
JSEGMENT_INLINE V add_pairs(V a, V b, std::index_sequence<kLane...>) {
  // A shuffle within 16 bytes is several times cheaper, so the lanes there are added first.
  constexpr size_t N = sizeof...(kLane), B = 16 / sizeof a[0];
  constexpr size_t kApart = kCount <= B ? 1 : B;
  constexpr auto first = [](size_t lane) {
    const size_t block = lane / B * B, twice = lane % B * 2;
    return kCount <= B ? block + twice % B + twice / B * N : block + lane;
  };
  return shuffle<first(kLane)...>(a, b) + shuffle<(first(kLane) + kApart)...>(a, b);
}

// With kCount = N, lane i is the sum of the lanes of vectors[i]. That takes three operations for
// each vector, where to fold each by itself takes two for each halving.
template <int kCount, int N, class V>
JSEGMENT_INLINE V fold_together(const V* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return add_pairs<kCount>(fold_together<kCount / 2, N>(vectors),
                             fold_together<kCount / 2, N>(vectors + kCount / 2),
                             std::make_index_sequence<N>{});
  }
}

// The sums of each kSpan neighbouring lanes of as many vectors, in order.
template <int kSpan, class V, size_t... kLane>
JSEGMENT_INLINE V fold_neighbours(const V* vectors, std::index_sequence<kLane...> lanes) {
  if constexpr (kSpan == 1) {
    return *vectors;
  } else {
    const V a = fold_neighbours<kSpan / 2>(vectors, lanes);
    const V b = fold_neighbours<kSpan / 2>(vectors + kSpan / 2, lanes);
    return shuffle<2 * kLane...>(a, b) + shuffle<(2 * kLane + 1)...>(a, b);
  }
}

// Writes the sum of each `span` lanes of some whole vectors, after which there is room for more.
// Returns the end of the sums.
template <int kSpan = kLanes<float> / 2>
float* fold_heads(Vector<float, kLanes<float>>* vectors, int64_t count, int span, float* to) {
  constexpr int N = kLanes<float>;
  if constexpr (kSpan > 2) {
    if (span < kSpan) return fold_heads<kSpan / 2>(vectors, count, span, to);
  }
  const auto fold = [&](int64_t first) JSEGMENT_LAMBDA {
    return fold_neighbours<kSpan>(vectors + first, std::make_index_sequence<N>{});
  };
  int64_t i = 0;
  for (; i + kSpan <= count; i += kSpan, to += N) store<float, N>(to, fold(i));
  if (i == count) return to;
  std::fill(vectors + count, vectors + i + kSpan, Vector<float, N>{});
  const auto sums = fold(i);
  const int64_t left = (count - i) * (N / kSpan);
  std::memcpy(to, &sums, left * sizeof *to);
  return to + left;
}

}  // namespace jsegment
