// The inner loops for sorted edges: each run of rows is reduced in registers and written once.
#pragma once

#include <algorithm>

#include "cpu/combine.h"
#include "cpu/terms.h"

namespace jsegment {

enum class Weights { kNone, kOne, kEachVector };

// Some columns of some runs, and where their totals go.
template <class A>
struct Tile {
  const int32_t* start;
  int runs;
  A* totals;
  int width;  // Of the totals.
  int column, columns;
};

// A tile of more than K - 2 and at most K vectors of N columns. A vector that would pass its end is
// moved back and overlaps its neighbour, so that no width needs a mask.
template <class Combine, class T, Weights kWeights, int N, int K, class A>
void reduce_tile(const Terms<A> terms, const Tile<A> tile) {
  using V = Register<A, N>;
  // Few vectors would wait for their own last addition, so alternate rows get their own.
  constexpr int kChains = K <= 2 ? 2 : 1;
  constexpr int kBytes = K * N * sizeof(T);
  const V identity = splat<V>(Combine::template kIdentity<A>);
  const char* data = reinterpret_cast<const char*>(static_cast<const T*>(terms.data) + tile.column);
  const int64_t row_bytes = terms.stride * sizeof(T), heads = terms.heads;
  const int32_t* const list = terms.list;
  const A* const weights =
      kWeights == Weights::kNone ? nullptr : terms.weights + tile.column / terms.head_width;
  int64_t at[K], head[K];
  unrolled<K>([&](int k) JSEGMENT_LAMBDA {
    at[k] = k < std::max(1, K - 2) ? k * N : std::min(k * N, tile.columns - N);
    head[k] = (tile.column % terms.head_width + static_cast<int>(at[k])) / terms.head_width;
  });
  const int64_t last_byte = tile.columns * sizeof(T) - 1;
  const bool straddles = (row_bytes | reinterpret_cast<uintptr_t>(data)) % std::min(64, kBytes);
  const Cache hint = terms.consecutive ? (kBytes < kStreamedRowBytes ? Cache::kFirst : Cache::kNone)
                                       : cache_for_gather(terms.source_bytes, kBytes);
  const int32_t* const later = list + (terms.consecutive ? 0 : rows_ahead_of_gather(kBytes));
  const char* const ahead = data + (terms.consecutive ? kStreamAhead : 0);
  const bool gathers = !terms.consecutive && tile.column == 0;

  A* totals = tile.totals + tile.column;
  for (int run = 0; run < tile.runs; ++run, totals += tile.width) {
    const int64_t begin = tile.start[run], end = tile.start[run + 1];
    int64_t i = begin;
    do {
      const bool continued = i > begin;
      const int64_t stop = std::min(end, i + kPiece);
      // The next block's lists arrive while this one's rows are added, and not in a pass of their
      // own, which would only wait for them.
      for (int64_t j = i; gathers && j < stop; j += 32) {
        const auto expect = [](const void* entry) JSEGMENT_LAMBDA {
          const uintptr_t next = reinterpret_cast<uintptr_t>(entry) + kStreamAhead;
          __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
          __builtin_prefetch(reinterpret_cast<const void*>(next + 64), 0, 2);
        };
        expect(list + j);
        expect(terms.groups + j);
        if constexpr (kWeights == Weights::kOne) expect(weights + j);
      }
      V sums[kChains][K];
      unrolled<kChains * K>([&](int k) JSEGMENT_LAMBDA { sums[k / K][k % K] = identity; });
      const auto add = [&](V* to, int64_t i) JSEGMENT_LAMBDA {
        const T* row = reinterpret_cast<const T*>(data + list[i] * row_bytes);
        unrolled<K>([&](int k) JSEGMENT_LAMBDA {
          V term = load<A, N>(row + at[k]);
          if constexpr (kWeights == Weights::kOne) term *= weights[i];
          if constexpr (kWeights == Weights::kEachVector) term *= weights[i * heads + head[k]];
          to[k] = Combine::apply(to[k], term);
        });
      };
      const auto expect = [&](auto locality, int64_t i) JSEGMENT_LAMBDA {
        const char* row = ahead + later[i] * row_bytes;
        unrolled<(kBytes + 63) / 64>([&](int k) JSEGMENT_LAMBDA {
          __builtin_prefetch(row + 64 * k, 0, decltype(locality)::value);
        });
        if (kBytes > 16 && straddles)
          __builtin_prefetch(row + last_byte, 0, decltype(locality)::value);
      };
      const auto expect_rows = [&](int64_t i) JSEGMENT_LAMBDA {
        if (hint == Cache::kFirst) {
          unrolled<kChains>([&](int c) JSEGMENT_LAMBDA { expect(Int<3>{}, i + c); });
        } else {
          unrolled<kChains>([&](int c) JSEGMENT_LAMBDA { expect(Int<2>{}, i + c); });
        }
      };
      for (; i + kChains <= stop; i += kChains) {
        if (hint != Cache::kNone) expect_rows(i);
        unrolled<kChains>([&](int c) JSEGMENT_LAMBDA { add(sums[c], i + c); });
      }
      if constexpr (kChains == 2) {
        // The odd row out is added and then perhaps dropped, since a branch would be a coin toss.
        V with_odd[K];
        unrolled<K>([&](int k) JSEGMENT_LAMBDA { with_odd[k] = sums[1][k]; });
        if (hint != Cache::kNone) expect(Int<2>{}, stop - 1);
        add(with_odd, stop - 1);
        using Mask = decltype(identity < identity);
        const Mask odd = Mask{} - static_cast<int>(i < stop);
        unrolled<K>([&](int k) JSEGMENT_LAMBDA {
          const Mask picked = ((Mask)with_odd[k] & odd) | ((Mask)sums[1][k] & ~odd);
          sums[0][k] = Combine::apply(sums[0][k], (V)picked);
        });
        i = stop;
      }
      if (continued) {
        unrolled<K>([&](int k) JSEGMENT_LAMBDA {
          sums[0][k] = Combine::apply(load<A, N>(totals + at[k]), sums[0][k]);
        });
      }
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { store<A, N>(totals + at[k], sums[0][k]); });
    } while (i < end);
  }
}

// Picks the fewest vectors that cover a tile. Each choice is a loop to compile, so only the usual
// kind of sum has all of them.
template <class Combine, class T, Weights kWeights>
constexpr int kMostVectors =
    std::is_same_v<Combine, Sum> && std::is_same_v<T, float> && kWeights != Weights::kEachVector
        ? kVectorsInRegisters
        : 8;

template <class Combine, class T, Weights kWeights, int K = 1, class A>
void reduce_vectors(const Terms<A>& terms, const Tile<A>& tile) {
  constexpr int kMost = kMostVectors<Combine, T, kWeights>;
  if constexpr (K < kMost) {
    constexpr int kNext = K + (K < (kMost > 8 ? 6 : 2) ? 1 : 2);
    if (tile.columns > K * kLanes<A>)
      return reduce_vectors<Combine, T, kWeights, kNext>(terms, tile);
  }
  reduce_tile<Combine, T, kWeights, kLanes<A>, K>(terms, tile);
}

// A tile of 2 to 2N - 1 columns.
template <class Combine, Weights kWeights, int N, class A>
void reduce_narrow(const Terms<A>& terms, const Tile<A>& tile) {
  if constexpr (N >= (kWeights == Weights::kEachVector ? kNarrowestHead : 2)) {
    if (tile.columns > N) return reduce_tile<Combine, A, kWeights, N, 2>(terms, tile);
    if (tile.columns == N) return reduce_tile<Combine, A, kWeights, N, 1>(terms, tile);
    reduce_narrow<Combine, kWeights, N / 2>(terms, tile);
  }
}

// Cuts the columns into tiles that fit in the registers.
template <class Combine, Weights kWeights, class A>
void reduce_columns(const Terms<A>& terms, Tile<A> tile) {
  constexpr int N = kLanes<A>;
  if (tile.columns < N) return reduce_narrow<Combine, kWeights, N / 2>(terms, tile);
  with_stored<A>(terms.type, [&](auto stored) {
    using T = decltype(stored);
    constexpr int kMost = kMostVectors<Combine, T, kWeights>;
    const int vectors = (tile.columns + N - 1) / N, end = tile.column + tile.columns;
    const int tiles = (vectors + kMost - 1) / kMost, first = tile.column;
    for (int i = 1; i <= tiles; ++i, tile.column += tile.columns) {
      tile.columns = std::min(end, first + vectors * i / tiles * N) - tile.column;
      reduce_vectors<Combine, T, kWeights>(terms, tile);
    }
  });
}

// Several passes over consecutive rows, for a few columns each, would not read memory in order.
template <class Combine, bool kWeighted, class A>
void reduce_in_memory(const Terms<A>& terms, Tile<A> tile) {
  with_stored<A>(terms.type, [&](auto stored) {
    const int lead = rows_ahead<A>(tile.width);
    for (int run = 0; run < tile.runs; ++run, tile.totals += tile.width) {
      set(tile.totals, Combine::template kIdentity<A>, tile.width);
      for (int i = tile.start[run]; i < tile.start[run + 1]; ++i) {
        terms.template combine_into<Combine, decltype(stored), kWeighted>(tile.totals, tile.width,
                                                                          i, lead, [](A*) {});
      }
    }
  });
}

// Rows of one column, where the vectors lie along the run.
template <class Combine, class A>
void reduce_scalars(const A* values, int size, const int32_t* start, int runs, A* totals) {
  constexpr int N = kLanes<A>;
  using V = Vector<A, N>;
  const V identity = splat<V>(Combine::template kIdentity<A>);
  const V lane = load<A, N>(Index::from(0).list);
  // The first `count` values from i on, in a vector.
  const auto leading = [&](int64_t i, int count) JSEGMENT_LAMBDA {
    if (i + N <= size) return lane < static_cast<A>(count) ? load<A, N>(values + i) : identity;
    V vector = identity;
    std::memcpy(&vector, values + i, count * sizeof(A));
    return vector;
  };
  const bool mostly_single = start[runs] - start[0] < runs + runs / 8;
  for (int64_t run = 0; run < runs; ++run) {
    int64_t i = start[run];
    const int64_t end = start[run + 1];
    prefetch(values + i, kStreamAhead, 1);
    if (mostly_single && end - i == 1) {
      totals[run] = values[i];
    } else if (end - i <= N) {
      totals[run] = fold_lanes<Combine, A, N>(leading(i, end - i));
    } else if constexpr (std::is_same_v<Combine, Sum> && std::is_same_v<A, float>) {
      Vector<double, N / 2> low{}, high{};
      for (; i + N < end; i += N) {
        prefetch(values + i + N, kStreamAhead, 1);
        low += load<double, N / 2>(values + i);
        high += load<double, N / 2>(values + i + N / 2);
      }
      totals[run] =
          fold_lanes<Sum, double, N / 2>(low + high) + fold_lanes<Sum, A, N>(leading(i, end - i));
    } else {
      V total = identity;
      for (; i + N < end; i += N) {
        prefetch(values + i + N, kStreamAhead, 1);
        total = Combine::apply(total, load<A, N>(values + i));
      }
      totals[run] = fold_lanes<Combine, A, N>(Combine::apply(total, leading(i, end - i)));
    }
  }
}

// Row r of `totals` becomes the reduction of the terms from start[r] to start[r + 1].
template <class Combine, class A>
void run_totals(const Terms<A>& terms, int width, const int32_t* start, int runs, A* totals) {
  if (runs == 0) return;
  if (start[runs] - start[0] == runs && !terms.weights && terms.consecutive) {
    const Array rows{static_cast<char*>(const_cast<void*>(terms.data)), terms.stride, terms.type,
                     true};
    const A* values = fetch(rows, Index::from(start[0]), runs, width, totals);
    if (values != totals) std::copy_n(values, runs * width, totals);
    return;
  }
  if (width == 1) {
    return reduce_scalars<Combine>(static_cast<const A*>(terms.data), terms.size, start, runs,
                                   totals);
  }
  const Tile<A> all{start, runs, totals, width, 0, width};
  const bool streamed = terms.consecutive && !fits_registers<A>(width);
  if constexpr (std::is_same_v<Combine, Sum>) {
    if (terms.weights) {
      const int span = terms.head_width;
      if (streamed) return reduce_in_memory<Sum, true>(terms, all);
      if (terms.heads == 1) return reduce_columns<Sum, Weights::kOne>(terms, all);
      // No vector may span two heads.
      const int step = span % kLanes<A> ? span : width;
      for (int column = 0; column < width; column += step) {
        reduce_columns<Sum, Weights::kEachVector>(terms,
                                                  {start, runs, totals, width, column, step});
      }
      return;
    }
  }
  if (streamed) return reduce_in_memory<Combine, false>(terms, all);
  reduce_columns<Combine, Weights::kNone>(terms, all);
}

}  // namespace jsegment
