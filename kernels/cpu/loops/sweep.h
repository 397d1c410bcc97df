// The inner loops for sorted rows, and for sums of gathered scalars. A *sweep* checks the edges,
// finds their runs and reduces each in registers, all in one pass, while it would otherwise wait
// for rows.
#pragma once

#include <algorithm>

#include "cpu/edges/heads.h"
#include "cpu/edges/panel.h"
#include "cpu/edges/terms.h"
#include "cpu/loops/lookahead.h"
#include "cpu/vectors/combine.h"

namespace jsegment {

// A sweep ends with its terms, or before the first edge that is out of order, that is out of range,
// or whose run would have no room. The first edge must be none of those. It also ends once a run
// has kBlock edges, which bounds the rounding error.
template <class A>
struct Sweep {
  int32_t last_group;
  int64_t width;
  // Where the totals go. The first run and the last may be parts of longer ones, so they have
  // places of their own. A lone run is the last. The others take the row of `matrix` that has
  // the number of their group, or else their own.
  A *first, *last, *matrix;
  bool by_group;
  int64_t most_runs;
  Runs& runs;  // Those that it took.

  // Whether edge i starts a run that may follow `count` others, the last of them `previous`.
  JSEGMENT_INLINE bool has_next_run(const Terms<A>& terms, int64_t i, int64_t count,
                                    int32_t previous) const {
    const int32_t group = terms.groups[i];
    return i < terms.size && static_cast<uint32_t>(terms.list[i]) < terms.rows &&
           group > previous && group <= last_group && count < most_runs;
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
constexpr bool kIsUsual = kSpecialises && std::is_same_v<Combine, Sum> &&
                          std::is_same_v<T, float> && kWeights != Weights::kEachHead;

// Its totals leave two registers for a term and its weight.
constexpr int kUsualVectors = std::min(kRegisters - 2, 2 * kUnrolledVectors);

// Tiles of more than two vectors have a loop for every so many.
template <class Combine, class T, Weights kWeights>
constexpr int kVectorStep = kIsUsual<Combine, T, kWeights> ? 1 : 2;

// The totals of one run in a tile that K vectors of N columns cover, and a step fewer do not. A
// vector that would pass its end is moved back and overlaps its neighbour. That beats a mask,
// except for one vector of up to 32 bytes, which is kMasked.
// GCC keeps these arrays in registers as members, but not as locals that nested lambdas capture.
template <class Combine, class T, Weights kWeights, int N, int K, bool kMasked, class A>
class TileTotals {
 public:
  JSEGMENT_INLINE TileTotals(const Terms<A>& terms, Range tile)
      : heads_(terms.heads), mask_(kMasked ? (1 << tile.size()) - 1 : 0) {
    const int columns = tile.size(), span = terms.head_width;
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      const int last = columns - (kPaired && k % 2 == 0 ? 2 * N : N);
      at_[k] = k < std::max(1, K - kStep) ? k * N : std::min(k * N, last);
      if constexpr (kWeights == Weights::kEachHead) weights_.place(k, tile.begin + at_[k], span);
      piece_[k] = earlier_[k] = identity();
    });
  }

  JSEGMENT_INLINE void add(const T* row, const A* weights, int64_t edge) {
    const auto add_weighted = [&](int k, V weight) JSEGMENT_LAMBDA {
      piece_[k] = add_product(piece_[k], weight, read(row, k));
    };
    if constexpr (kWeights == Weights::kEachHead) {
      prefetch_list(weights + edge * heads_);
      weights_.for_vectors(weights + edge * heads_, add_weighted);
    } else if constexpr (kWeights == Weights::kOne) {
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { add_weighted(k, splat<V>(weights[edge])); });
    } else {
      unrolled<K>([&](int k)
                      JSEGMENT_LAMBDA { piece_[k] = Combine::apply(piece_[k], read(row, k)); });
    }
  }

  // Adds term(column) to each vector.
  template <class Term>
  JSEGMENT_INLINE void add(const Term& term) {
    unrolled<K>([&](int k) JSEGMENT_LAMBDA { piece_[k] += term(at_[k]); });
  }

  JSEGMENT_INLINE void end_piece() {
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      earlier_[k] = Combine::apply(earlier_[k], piece_[k]);
      piece_[k] = identity();
    });
  }

  JSEGMENT_INLINE void end_run(A* tile) {
    end_piece();
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      if constexpr (kPaired) {
        store<A, N>(tile + at_[k], interleave<N>(earlier_[k & ~1], earlier_[k | 1], k % 2));
      } else if constexpr (kMasked) {
        store_masked<N>(tile, mask_, earlier_[k]);
      } else {
        store<A, N>(tile + at_[k], earlier_[k]);
      }
    });
    unrolled<K>([&](int k) JSEGMENT_LAMBDA { earlier_[k] = identity(); });
  }

 private:
  using V = Register<A, N>;
  static constexpr int kStep = kVectorStep<Combine, T, kWeights>;
  // Two vectors of bfloat16 take half the work to widen as their even and their odd columns.
  static constexpr bool kPaired =
      std::is_same_v<T, BFloat16> && K > 2 && kWeights != Weights::kEachHead;

  static JSEGMENT_INLINE V identity() { return splat<V>(Combine::template kIdentity<A>); }

  JSEGMENT_INLINE V read(const T* row, int k) const {
    if constexpr (kPaired) return load_alternate<N>(row + at_[k & ~1], k % 2);
    if constexpr (kMasked) return load_masked<N>(row, mask_);
    return load<A, N>(row + at_[k]);
  }

  const int64_t heads_;
  const uint8_t mask_;
  int64_t at_[K];
  std::conditional_t<kWeights == Weights::kEachHead, HeadWeights<A, N, K>, char> weights_;
  V piece_[K], earlier_[K];  // The run's terms in this piece, and in those before it.
};

// Each edge is checked by two comparisons whose branches are not taken. To check a vector at a time
// takes more instructions than that, during which no row is asked for.
template <class Combine, class T, Weights kWeights, int N, int K, bool kMasked = false,
          Probing kProbing = Probing::kNone, class A>
void sweep_tile(const Terms<A> terms, const Sweep<A> sweep, const Range tile) {
  const char* const data = static_cast<const char*>(terms.data) + tile.begin * sizeof(T);
  const int64_t row_bytes = terms.stride * sizeof(T), size = terms.size;
  const auto* const list = reinterpret_cast<const uint32_t*>(terms.list);
  TileTotals<Combine, T, kWeights, N, K, kMasked, A> totals(terms, tile);
  constexpr int kSpare = (K > 2 ? kVectorStep<Combine, T, kWeights> : 1) * N * sizeof(T);
  const Lookahead<K * N * sizeof(T), kSpare> lookahead(terms, row_bytes, tile.size() * sizeof(T));
  constexpr bool kProbes = kProbing != Probing::kNone;
  ProbedTile<kProbing, N> probed(kProbes ? *terms.probes : Probes(), terms.stride, tile.begin);
  constexpr bool kUnrolls =
      !kProbes && kIsUsual<Combine, T, kWeights> && K * N * sizeof(T) <= kUnrolledRowBytes;
  A* to = sweep.first;
  int64_t i = 0, count = 1;
  const auto add_runs = [&](Hints hints) JSEGMENT_LAMBDA {
    const uint32_t* const later = list + hints.lead;
    for (int32_t group = terms.groups[0];;) {
      terms.expect_lists(i, kWeights == Weights::kOne);
      if constexpr (kProbes) probed.start(group, K * N * sizeof(float));
      const int64_t end = std::min(size, i + kPiece);
      const auto add = [&]() JSEGMENT_LAMBDA {
        if (__builtin_expect(terms.groups[i] != group || list[i] >= terms.rows, 0)) return false;
        lookahead.expect(hints, data, later[i] * row_bytes);
        const auto* row = reinterpret_cast<const T*>(data + list[i] * row_bytes);
        if constexpr (kProbes) {
          probed.for_gathered([&](const float* matrix) JSEGMENT_LAMBDA {
            lookahead.expect(hints, matrix, later[i] * row_bytes);
          });
          probed.with_terms(row, list[i],
                            [&](const auto& term) JSEGMENT_LAMBDA { totals.add(term); });
        } else {
          totals.add(row, terms.weights, i);
        }
        ++i;
        return true;
      };
      if (kUnrolls && end - i == kPiece) {
        static_assert(kPiece % 4 == 0);
        while (add() && add() && add() && add() && i < end) {
        }
      } else {
        while (add() && i < end) {
        }
      }
      if (i == end && i < size && i - sweep.runs.start[count - 1] < kBlock) {
        totals.end_piece();
      } else if (sweep.has_next_run(terms, i, count, group)) {
        totals.end_run(to + tile.begin);
        group = terms.groups[i];
        to = sweep.start_run(terms, i, count++);
        // Wide totals would wait to be stored.
        if constexpr (constexpr int kBytes = K * N * sizeof(A); kBytes >= 2 * kUnrolledRowBytes) {
          const int64_t ahead = kRowsAhead / 2 * sweep.width * sizeof(A);
          prefetch_row(to + tile.begin, ahead, Int<(kBytes + 63) / 64>{});
        }
      } else {
        return;
      }
    }
  };
  lookahead.template with_hints<!kProbes && kIsUsual<Combine, T, kWeights>>(add_runs);
  totals.end_run(sweep.last + tile.begin);
  sweep.end(i, count);
}

template <class Combine, class T, Weights kWeights>
constexpr int kMostVectors = kIsUsual<Combine, T, kWeights> ? kUsualVectors : kUnrolledVectors;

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

// Rows that fill no whole vector. Only a sum has rows of one column, or narrow rows to widen.
template <class Combine, class T, Weights kWeights, class A>
void sweep_narrow(const Terms<A>& terms, const Sweep<A>& sweep) {
  constexpr bool kSums = std::is_same_v<Combine, Sum>;
  constexpr bool kHeads = kWeights == Weights::kEachHead;
  constexpr int kFewestLanes = kHeads ? 4 : kSums ? 1 : 2, kHalf = kLanes<A> / 2;
  if constexpr (kHalf >= kFewestLanes &&
                (kHeads ? std::is_same_v<T, float> : kSums || !kIsHalf<T>)) {
    with_vectors<A, kFewestLanes, 2, kHalf>(sweep.width, [&](auto lanes, auto vectors) {
      constexpr bool kMasked =
          kHasMasks && std::is_same_v<T, float> && !kHeads && vectors == 2 && lanes <= 4;
      constexpr int N = kMasked ? 2 * lanes : lanes, K = kMasked ? 1 : vectors;
      sweep_tile<Combine, T, kWeights, N, K, kMasked>(terms, sweep, {0, sweep.width});
    });
  }
}

// Cuts the columns into tiles that fit in the registers.
template <class Combine, Weights kWeights, class A>
void sweep_columns(const Terms<A>& terms, const Sweep<A>& sweep) {
  constexpr int N = kLanes<A>;
  with_stored<A>(terms.type, [&](auto stored) {
    using T = decltype(stored);
    if (sweep.width < N) return sweep_narrow<Combine, T, kWeights>(terms, sweep);
    const Tiles tiles = Tiles::of_at_most(kMostVectors<Combine, T, kWeights>, N, sweep.width);
    for (int i = 0; i < tiles.count; ++i)
      sweep_vectors<Combine, T, kWeights>(terms, sweep, tiles[i]);
  });
}

template <Probing kProbing, class A>
void sweep_probed(const Terms<A>& terms, const Sweep<A>& sweep) {
  const Tiles tiles = Tiles::of_at_most(kUnrolledVectors, kLanes<A>, sweep.width);
  for (int i = 0; i < tiles.count; ++i) {
    with_vectors<A, kProbedLanes, kUnrolledVectors>(tiles[i].size(), [&](auto lanes, auto vectors) {
      sweep_tile<Sum, float, Weights::kNone, lanes, vectors, false, kProbing>(terms, sweep,
                                                                              tiles[i]);
    });
  }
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
      const bool last = !sweep.has_next_run(terms, end, count, terms.groups[i]);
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
  if constexpr (std::is_same_v<Combine, Sum> && std::is_same_v<A, int32_t>) {
    if (terms.probes) return sweep_probed<Probing::kCount>(terms, sweep);
  } else if constexpr (std::is_same_v<Combine, Sum> && std::is_same_v<A, float>) {
    switch (terms.probes ? terms.probes->kind : Probing::kNone) {
      case Probing::kDeviation: return sweep_probed<Probing::kDeviation>(terms, sweep);
      case Probing::kWhereTied: return sweep_probed<Probing::kWhereTied>(terms, sweep);
      case Probing::kScaled: return sweep_probed<Probing::kScaled>(terms, sweep);
      default: break;
    }
  }
  const bool usual =
      kSpecialises && std::is_same_v<Combine, Sum> && terms.type == Type::kF32 && terms.heads == 1;
  const bool held =
      usual ? sweep.width <= kRegisters / 2 * kLanes<A> : fits_registers<A>(sweep.width);
  const bool streamed = terms.consecutive && !held;
  if constexpr (kWeighs<Combine, A>) {
    if (terms.weights) {
      if (streamed) return sweep_in_memory<Sum, true>(terms, sweep);
      if (terms.heads == 1) return sweep_columns<Sum, Weights::kOne>(terms, sweep);
      return sweep_columns<Sum, Weights::kEachHead>(terms, sweep);
    }
  }
  if (streamed) return sweep_in_memory<Combine, false>(terms, sweep);
  sweep_columns<Combine, Weights::kNone>(terms, sweep);
}

}  // namespace jsegment
