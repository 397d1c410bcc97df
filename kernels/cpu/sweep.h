// The inner loops for sorted rows of two or more columns. A *sweep* checks the edges, finds their
// runs and reduces each in registers, all in one pass, while it would otherwise wait for rows.
#pragma once

#include <algorithm>

#include "cpu/combine.h"
#include "cpu/heads.h"
#include "cpu/lists.h"
#include "cpu/lookahead.h"
#include "cpu/terms.h"

namespace jsegment {

// A sweep ends with its terms, or before the first edge that is out of order, that is out of range,
// or whose run would have no room. The first edge must be none of those.
template <class A>
struct Sweep {
  int32_t last_group;
  int width;
  // Where the totals go. The first run and the last may be parts of longer ones, so they have
  // places of their own. A lone run is the last. The others take the row of `matrix` that has
  // the number of their group, or else their own.
  A *first, *last, *matrix;
  bool by_group;
  int most_runs;
  Runs& runs;  // Those that it took.

  // Whether edge i may follow `count` runs.
  JSEGMENT_INLINE bool accepts(const Terms<A>& terms, int64_t i, int64_t count) const {
    const int32_t group = terms.groups[i], previous = runs.group[count - 1];
    return i < terms.size && static_cast<uint32_t>(terms.list[i]) < terms.rows &&
           (group == previous || (group > previous && group <= last_group && count < most_runs));
  }

  // Notes that edge i starts a run, and returns the place of its total.
  JSEGMENT_INLINE A* start_run(const Terms<A>& terms, int64_t i, int64_t run) const {
    const int64_t group = terms.groups[i];
    runs.group[run] = group;
    runs.start[run] = i;
    return matrix + (by_group ? group : run) * width;
  }

  JSEGMENT_INLINE void end(int64_t i, int64_t count) const {
    runs.count = count;
    runs.start[count] = i;
  }
};

// Each special case is a loop to compile, so only the usual kind of sum has them all.
template <class Combine, class T, Weights kWeights>
constexpr bool kIsUsual =
    std::is_same_v<Combine, Sum> && std::is_same_v<T, float> && kWeights != Weights::kEachHead;

// Tiles of more than two vectors have a loop for every so many.
template <class Combine, class T, Weights kWeights>
constexpr int kVectorStep = kIsUsual<Combine, T, kWeights> && kVectorBytes > 16 ? 1 : 2;

// The totals of one run in a tile that K vectors of N columns cover, and a step fewer do not. A
// vector that would pass its end is moved back and overlaps its neighbour, which beats a mask.
// GCC keeps these arrays in registers as members, but not as locals that nested lambdas capture.
template <class Combine, class T, Weights kWeights, int N, int K, class A>
class TileTotals {
 public:
  JSEGMENT_INLINE TileTotals(const Terms<A>& terms, Range tile)
      : heads_(terms.heads), column_(tile.begin) {
    const int columns = tile.size(), span = terms.head_width;
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      at_[k] = k < std::max(1, K - kStep) ? k * N : std::min(k * N, columns - N);
      if constexpr (kWeights == Weights::kEachHead) weights_.place(k, column_ + at_[k], span);
      piece_[k] = earlier_[k] = identity();
    });
  }

  JSEGMENT_INLINE void add(const T* row, const A* weights, int64_t edge) {
    const auto add_weighted = [&](int k, V weight) JSEGMENT_LAMBDA {
      piece_[k] = add_product(piece_[k], weight, load<A, N>(row + at_[k]));
    };
    if constexpr (kWeights == Weights::kEachHead) {
      prefetch_list(weights + edge * heads_);
      weights_.for_vectors(weights + edge * heads_, add_weighted);
    } else if constexpr (kWeights == Weights::kOne) {
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { add_weighted(k, splat<V>(weights[edge])); });
    } else {
      unrolled<K>([&](int k) JSEGMENT_LAMBDA {
        piece_[k] = Combine::apply(piece_[k], load<A, N>(row + at_[k]));
      });
    }
  }

  JSEGMENT_INLINE void end_piece() {
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      earlier_[k] = Combine::apply(earlier_[k], piece_[k]);
      piece_[k] = identity();
    });
  }

  JSEGMENT_INLINE void end_run(A* row) {
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      store<A, N>(row + column_ + at_[k], Combine::apply(earlier_[k], piece_[k]));
      piece_[k] = earlier_[k] = identity();
    });
  }

 private:
  using V = Register<A, N>;
  static constexpr int kStep = kVectorStep<Combine, T, kWeights>;
  static JSEGMENT_INLINE V identity() { return splat<V>(Combine::template kIdentity<A>); }

  const int64_t heads_, column_;
  int64_t at_[K];
  std::conditional_t<kWeights == Weights::kEachHead, HeadWeights<A, K>, char> weights_;
  V piece_[K], earlier_[K];  // The run's terms in this piece, and in those before it.
};

// The loop is over pieces and not over runs. So its prefetches keep an even pace, and the start of
// a run is the only branch that is hard to predict.
template <class Combine, class T, Weights kWeights, int N, int K, class A>
void sweep_tile(const Terms<A> terms, const Sweep<A> sweep, const Range tile) {
  const char* const data = static_cast<const char*>(terms.data) + tile.begin * sizeof(T);
  const int64_t row_bytes = terms.stride * sizeof(T);
  TileTotals<Combine, T, kWeights, N, K, A> totals(terms, tile);
  const Lookahead<K * N * sizeof(T)> lookahead(terms, data, row_bytes, tile.size() * sizeof(T));
  const RowAddresses addresses(data, row_bytes, terms.list);
  alignas(64) RowAddresses::Ring ring;
  A* to = sweep.first;
  int64_t i = 0, count = 1;
  const auto start_run = [&](int64_t edge) JSEGMENT_LAMBDA {
    totals.end_run(to);
    to = sweep.start_run(terms, edge, count++);
  };
  const auto add_whole_pieces = [&](Hints hints) JSEGMENT_LAMBDA {
    const int lead = rows_ahead_in(hints.cache);
    for (int64_t first = 0; first < lead; first += kPiece) addresses.find(first, ring);
    for (Piece next; i + kPiece <= terms.size; i += kPiece, totals.end_piece()) {
      terms.template expect_lists<kWeights == Weights::kOne>(i, kSweptListAhead);
      if (!next.read(terms.groups + i, terms.list + i, terms.rows) ||
          terms.groups[i + kPiece] > sweep.last_group || !next.fits(sweep.most_runs - count)) {
        return;
      }
      const uint64_t *rows = addresses.of(i, ring), *later = addresses.find(i + lead, ring);
      unsigned starts = next.starts;
      for (int64_t j = 0; j < kPiece; ++j, starts >>= 1) {
        if (__builtin_expect(starts & 1, 0)) start_run(i + j);
        lookahead.expect(hints, later[j]);
        totals.add(reinterpret_cast<const T*>(rows[j]), terms.weights, i + j);
      }
    }
  };
  // To test the hints at each edge costs a tenth of the time, but each case is a loop to compile.
  if constexpr (std::is_same_v<Combine, Sum> && std::is_same_v<A, float> && kVectorBytes > 16) {
    lookahead.with_hints(add_whole_pieces);
  } else {
    add_whole_pieces(lookahead.hints);
  }
  // What is left of a piece, or one that has a fault, goes edge by edge.
  for (const int64_t end = i + kPiece; i < end && sweep.accepts(terms, i, count); ++i) {
    if (terms.groups[i] != sweep.runs.group[count - 1]) start_run(i);
    totals.add(reinterpret_cast<const T*>(data + terms.list[i] * row_bytes), terms.weights, i);
  }
  totals.end_run(sweep.last);
  sweep.end(i, count);
}

template <class Combine, class T, Weights kWeights>
constexpr int kMostVectors = kIsUsual<Combine, T, kWeights> ? kVectorsInRegisters : 8;

// Picks the fewest vectors that cover a tile.
template <class Combine, class T, Weights kWeights, int K = 1, class A>
void sweep_vectors(const Terms<A>& terms, const Sweep<A>& sweep, Range tile) {
  constexpr int kMost = kMostVectors<Combine, T, kWeights>;
  if constexpr (K < kMost) {
    constexpr int kNext = K + (K < 2 ? 1 : kVectorStep<Combine, T, kWeights>);
    if (tile.size() > K * kLanes<A>)
      return sweep_vectors<Combine, T, kWeights, kNext>(terms, sweep, tile);
  }
  sweep_tile<Combine, T, kWeights, kLanes<A>, K>(terms, sweep, tile);
}

// A tile of 2 to 2N - 1 columns.
template <class Combine, Weights kWeights, int N, class A>
void sweep_narrow(const Terms<A>& terms, const Sweep<A>& sweep, Range tile) {
  if constexpr (N >= 2 && kWeights != Weights::kEachHead) {
    if (tile.size() > N) return sweep_tile<Combine, A, kWeights, N, 2>(terms, sweep, tile);
    if (tile.size() == N) return sweep_tile<Combine, A, kWeights, N, 1>(terms, sweep, tile);
    sweep_narrow<Combine, kWeights, N / 2>(terms, sweep, tile);
  }
}

// Cuts the columns into tiles that fit in the registers.
template <class Combine, Weights kWeights, class A>
void sweep_columns(const Terms<A>& terms, const Sweep<A>& sweep, Range columns) {
  constexpr int N = kLanes<A>;
  if (columns.size() < N) return sweep_narrow<Combine, kWeights, N / 2>(terms, sweep, columns);
  with_stored<A>(terms.type, [&](auto stored) {
    using T = decltype(stored);
    constexpr int kMost = kMostVectors<Combine, T, kWeights>;
    const int vectors = (columns.size() + N - 1) / N, tiles = (vectors + kMost - 1) / kMost;
    Range tile{columns.begin, columns.begin};
    for (int i = 1; i <= tiles; ++i) {
      tile = {tile.end, i == tiles ? columns.end : columns.begin + vectors * i / tiles * N};
      sweep_vectors<Combine, T, kWeights>(terms, sweep, tile);
    }
  });
}

// Several passes over consecutive rows, for a few columns each, would not read memory in order.
template <class Combine, bool kWeighted, class A>
void sweep_in_memory(const Terms<A>& terms, const Sweep<A>& sweep) {
  with_stored<A>(terms.type, [&](auto stored) {
    const int width = sweep.width, lead = rows_ahead<A>(width);
    A* to = sweep.first;
    for (int64_t i = 0, count = 1;; to = sweep.start_run(terms, i, count++)) {
      int64_t end = i;
      while (end < terms.size && terms.groups[end] == terms.groups[i]) ++end;
      const bool last = !sweep.accepts(terms, end, count);
      if (last) to = sweep.last;
      set(to, Combine::template kIdentity<A>, width);
      for (; i < end; ++i) {
        terms.template combine_into<Combine, decltype(stored), kWeighted>(to, width, i, lead,
                                                                          [](A*) {});
      }
      if (last) return sweep.end(end, count);
    }
  });
}

template <class Combine, class A>
void sweep_rows(const Terms<A>& terms, const Sweep<A>& sweep) {
  sweep.start_run(terms, 0, 0);
  const Range all{0, sweep.width};
  const bool streamed = terms.consecutive && !fits_registers<A>(sweep.width);
  if constexpr (std::is_same_v<Combine, Sum> && std::is_floating_point_v<A>) {
    if (terms.weights) {
      if (streamed) return sweep_in_memory<Sum, true>(terms, sweep);
      if (terms.heads == 1) return sweep_columns<Sum, Weights::kOne>(terms, sweep, all);
      return sweep_columns<Sum, Weights::kEachHead>(terms, sweep, all);
    }
  }
  if (streamed) return sweep_in_memory<Combine, false>(terms, sweep);
  sweep_columns<Combine, Weights::kNone>(terms, sweep, all);
}

}  // namespace jsegment
