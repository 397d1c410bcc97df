// Transposes in registers. A shuffle within a block of 16 bytes is the cheapest, so most work is
// done there.
#pragma once

#include "cpu/vectors/simd.h"

namespace jsegment {

template <class V>
constexpr int kBlockLanes = 16 / sizeof(std::declval<V>()[0]);

// In each block, a[0], b[0], a[1], b[1] of its first or its second half.
template <bool kSecond, class V, size_t... kLane>
JSEGMENT_INLINE V zip_lanes(V a, V b, std::index_sequence<kLane...>) {
  constexpr size_t N = sizeof...(kLane), B = kBlockLanes<V>;
  return shuffle<(kLane / B * B + (kSecond * B + kLane % B) / 2 + kLane % 2 * N)...>(a, b);
}

// The even or the odd blocks of a and then of b.
template <bool kOdd, class V, size_t... kLane>
JSEGMENT_INLINE V unzip_blocks(V a, V b, std::index_sequence<kLane...>) {
  constexpr size_t B = kBlockLanes<V>;
  return shuffle<((kLane / B * 2 + kOdd) * B + kLane % B)...>(a, b);
}

// Transposes each square of blocks in kBlockLanes vectors.
template <class V>
JSEGMENT_INLINE void transpose_blocks(V* tile) {
  constexpr int B = kBlockLanes<V>;
  constexpr std::make_index_sequence<kLanesOf<V>> kEach{};
  unrolled<B / 2>([&](int) JSEGMENT_LAMBDA {
    V next[B];
    unrolled<B / 2>([&](int i) JSEGMENT_LAMBDA {
      next[2 * i] = zip_lanes<false>(tile[i], tile[i + B / 2], kEach);
      next[2 * i + 1] = zip_lanes<true>(tile[i], tile[i + B / 2], kEach);
    });
    unrolled<B>([&](int i) JSEGMENT_LAMBDA { tile[i] = next[i]; });
  });
}

// Transposes as many vectors as one has lanes.
template <class V>
JSEGMENT_INLINE void transpose(V* tile) {
  constexpr int B = kBlockLanes<V>, M = kLanesOf<V> / B;
  constexpr std::make_index_sequence<kLanesOf<V>> kEach{};
  unrolled<M>([&](int group) JSEGMENT_LAMBDA { transpose_blocks(tile + group * B); });
  unrolled<M / 2 * B>([&](int turn) JSEGMENT_LAMBDA {
    V* const column = tile + turn % B;
    V next[M];
    unrolled<M / 2>([&](int i) JSEGMENT_LAMBDA {
      next[i] = unzip_blocks<false>(column[2 * i * B], column[(2 * i + 1) * B], kEach);
      next[i + M / 2] = unzip_blocks<true>(column[2 * i * B], column[(2 * i + 1) * B], kEach);
    });
    unrolled<M>([&](int i) JSEGMENT_LAMBDA { column[i * B] = next[i]; });
  });
}

// The first block holds the fold of all the lanes of each of kBlockLanes vectors.
template <class Combine, class V>
JSEGMENT_INLINE V fold_columns(V* tile) {
  constexpr int B = kBlockLanes<V>;
  constexpr std::make_index_sequence<kLanesOf<V>> kEach{};
  unrolled<B / 2>([&](int turn) JSEGMENT_LAMBDA {
    const int half = B / 2 >> turn;
    unrolled<B / 2>([&](int i) JSEGMENT_LAMBDA {
      if (i >= half) return;
      tile[i] = Combine::apply(zip_lanes<false>(tile[i], tile[i + half], kEach),
                               zip_lanes<true>(tile[i], tile[i + half], kEach));
    });
  });
  V all = tile[0];
  unrolled<kLanesOf<V> / B / 2>([&](int) JSEGMENT_LAMBDA {
    all = Combine::apply(unzip_blocks<false>(all, all, kEach), unzip_blocks<true>(all, all, kEach));
  });
  return all;
}

}  // namespace jsegment
