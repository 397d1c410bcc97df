// The inner loop for edges in any order: a running total in memory for each group.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/edges/terms.h"
#include "cpu/vectors/combine.h"

namespace jsegment {

// A group's finished laps. It is not even initialised before the first.
struct Laps {
  int32_t terms;
  int32_t spill;  // Which of the spills has their sum.
};

// Sums in double, handed out as groups end their first lap. A place for every group would be mostly
// fresh pages, with a fault for each that is used.
struct Spills {
  double* sums;
  std::atomic<int32_t> used{0};
};

// Counts are kept in a byte, so that they take little of the cache. After every kLap terms the
// count moves to `laps`, and a sum moves to `spills`, which bounds its rounding error at any
// length.
template <class Combine, class A>
struct Accumulators {
  static constexpr bool kSpills = std::is_same_v<Combine, Sum> && std::is_same_v<A, float>;

  A* totals;
  // Twice the terms in this lap, plus one if there was an earlier lap. So a lap ends with a carry.
  uint8_t* ticks;
  static_assert(2 * kLap == 256);
  Laps* laps;
  Spills* spills;
  int64_t width;
  bool counted;  // Whether the result depends on which groups are empty, or on their counts.
  bool streams;  // Whether consecutive rows are too many for the cache, and need a prefetch.
  int64_t groups;
  mutable bool any_lap = false;

  void reset(Range groups) const {
    set(totals + groups.begin * width, Combine::template kIdentity<A>, groups.size() * width);
  }

  void reset(const int32_t* groups, int size) const {
    with_width(width, [&](auto columns) {
      for (int i = 0; i < size; ++i) {
        prefetch(totals, int64_t{groups[i + 2 * kRowsAhead]} * columns * sizeof(A), 1);
        set(totals + int64_t{groups[i]} * columns, Combine::template kIdentity<A>, columns);
      }
    });
  }

  void add(const Terms<A>& terms) const {
    if constexpr (kSpills) {
      if (unrolls(terms)) {
        return with_stored<A>(terms.type,
                              [&](auto stored) { add_unrolled<decltype(stored)>(terms); });
      }
    }
    if (width > kNarrow || terms.heads > 1 || terms.type != kTypeOf<A>) {
      return with_stored<A>(terms.type, [&](auto stored) {
        using T = decltype(stored);
        if constexpr (kWeighs<Combine, A>) {
          if (terms.weights) return add_wide<T, true>(*this, terms);
        }
        add_wide<T, false>(*this, terms);
      });
    }
    const auto add_columns = [&](auto columns) {
      if constexpr (kWeighs<Combine, A>) {
        if constexpr (!kSpills) {
          if (terms.weights && !counted) return add_narrow<false, Sum, true>(*this, terms, columns);
        }
        if (terms.weights) return add_narrow<true, Sum, true>(*this, terms, columns);
      }
      if constexpr (kIsExtreme<Combine>) {
        if (all_beat_identity(terms))
          return add_narrow<false, typename Combine::OfNumbers>(*this, terms, columns);
      }
      if constexpr (!kSpills) {
        if (!counted) return add_narrow<false>(*this, terms, columns);
      }
      add_narrow<true>(*this, terms, columns);
    };
    width == kNarrow ? add_columns(Int<kNarrow>{}) : with_width(width, add_columns);
  }

  // Adds a group's earlier laps to its totals.
  void close_laps(int64_t group) const {
    if constexpr (kSpills) {
      const double* from = spill(group);
      A* to = totals + group * width;
#pragma omp simd
      for (int64_t c = 0; c < width; ++c) to[c] += from[c];
    }
  }

  // Whether a group has a term. One whose total has left the identity has, counted or not.
  static bool occupied(int32_t count, A total) {
    return (count != 0) | (total != Combine::template kIdentity<A>);
  }

 private:
  double* spill(int64_t group) const { return spills->sums + laps[group].spill * width; }

  __attribute__((noinline)) void end_lap(int64_t number) const {
    const bool first = !ticks[number];
    any_lap = true;
    ticks[number] = 1;
    laps[number].terms = (first ? 0 : laps[number].terms) + kLap;
    if constexpr (kSpills) {
      if (first) laps[number].spill = spills->used.fetch_add(1, std::memory_order_relaxed);
      A* from = totals + number * width;
      double* to = spill(number);
      for_columns<double>(width, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
        const auto lap = load<double, lanes>(from + c);
        store<double, lanes>(to + c, first ? lap : lap + load<double, lanes>(to + c));
        store<A, lanes>(from + c, Register<A, lanes>{});
      });
    }
  }

  // On narrow rows, counting and the care for NaN take half of an extreme's time. Terms that beat
  // the identity need neither.
  bool all_beat_identity(const Terms<A>& terms) const {
    if (!terms.consecutive || terms.stride != width) return false;
    const A* values = static_cast<const A*>(terms.data);
    const int64_t size = terms.size * width;
    int beaten = 0;
#pragma omp simd reduction(+ : beaten)
    for (int64_t i = 0; i < size; ++i) beaten += Combine::beats_identity(values[i]);
    return beaten == size;
  }

  JSEGMENT_INLINE void tick(uint8_t* ticks, int64_t number) const {
    uint8_t* const count = ticks + number;
    if (__builtin_expect(__builtin_add_overflow(*count, uint8_t{2}, count), 0)) end_lap(number);
  }

  // Calls add(i, group, row) for each edge, kTurn in each turn, and prefetches what they will need.
  // It copies what it uses into locals: for all the compiler knows, a store to a byte could change
  // anything else. A total reaches into kLines cache lines. With kDense, the rows lie end to end.
  template <int kTurn, int kLines, bool kDense, class T, class Width, class Add>
  JSEGMENT_INLINE static void for_edges(const Accumulators& self, const Terms<A> terms, Width width,
                                        const Add& add) {
    constexpr Int<(kLines * sizeof(T) + sizeof(A) - 1) / sizeof(A)> kRowLines;
    const A* const totals = self.totals;
    const T* const data = static_cast<const T*>(terms.data);
    const int32_t *const groups = terms.groups, *const list = terms.list;
    const int64_t size = terms.size, stride = kDense ? int64_t{width} : terms.stride;
    const auto row_of = [=](int64_t i)
                            JSEGMENT_LAMBDA { return data + (kDense ? i : list[i]) * stride; };
    // The gradient of sorted edges comes back to one row, which needs only a hint now and then.
    const bool jumps = !terms.consecutive && !is_near(list, size);
    const int64_t reach = (self.groups + (jumps ? terms.rows : 0)) * width * sizeof(A);
    const bool far_totals = reach > (kDense ? kL2Bytes : kL2Bytes / 2);
    const bool far_rows = terms.consecutive ? self.streams : jumps && far_totals;
    constexpr int kLead = kDense ? kFarRowsAhead : kLines == 1 ? 2 * kRowsAhead : kRowsAhead;
    int64_t i = 0;
    while (i + kPiece <= size) {
      if constexpr (kDense) {
        prefetch(groups + i, kStreamAhead, 1);
        if (far_rows) prefetch(row_of(i), kStreamAhead, kPiece * width * sizeof(T));
      } else {
        terms.expect_lists(i, terms.weights);
        prefetch_row(row_of(i + 2 * kRowsAhead), 0, kRowLines);
      }
#pragma GCC unroll 1
      for (const int64_t end = i + kPiece; i < end; i += kTurn) {
        int64_t own[kTurn];
        unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA { own[k] = groups[i + k]; });
        if (far_totals) {
          unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA {
            prefetch_row(totals + int64_t{groups[i + k + kLead]} * width, 0, Int<kLines>{});
          });
        }
        if (!kDense && far_rows)
          unrolled<kTurn>(
              [&](int k) JSEGMENT_LAMBDA { prefetch_row(row_of(i + k + kLead), 0, kRowLines); });
        unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA { add(i + k, own[k], row_of(i + k)); });
      }
    }
    for (; i < size; ++i) add(i, groups[i], row_of(i));
  }

  template <bool kCounts, class Step = Combine, bool kWeighted = false, class Width>
  __attribute__((noinline)) static void add_narrow(const Accumulators& self, const Terms<A> terms,
                                                   Width width) {
    constexpr bool kScalar = std::is_same_v<Width, Int<1>>;
    constexpr bool kUsual =
        kSpecialises && (kSpills || (sizeof(A) == 4 && !kCounts)) && !std::is_integral_v<Width>;
    A* const totals = self.totals;
    uint8_t* const ticks = self.ticks;
    const auto add = [&](int64_t i, int64_t group, const A* row) JSEGMENT_LAMBDA {
      A* total = totals + group * width;
      const A weight = kWeighted ? terms.weights[i] : 1;
      // On scalars, an extreme's test for NaN would become a branch, and its sign would pass
      // through an integer register.
      if constexpr (kScalar && (!kIsExtreme<Combine> || std::is_integral_v<A>)) {
        *total = Step::apply(*total, kWeighted ? *row * weight : *row);
      } else {
        for_columns<A>(width, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
          auto term = load<A, lanes>(row + c);
          if constexpr (kWeighted) term *= weight;
          store<A, lanes>(total + c, Step::apply(load<A, lanes>(total + c), term));
        });
      }
      if constexpr (kCounts) self.tick(ticks, group);
    };
    if constexpr (kUsual && !kWeighted && (kScalar || std::is_same_v<A, float>)) {
      if (terms.consecutive && terms.stride == width)
        return for_edges<8, 1, true, A>(self, terms, width, add);
    }
    for_edges<kUsual && kSpills ? 8 : 1, 1, false, A>(self, terms, width, add);
  }

  bool unrolls(const Terms<A>& terms) const {
    if (width > kUnrolledVectors * kLanes<A>) return false;
    if (width > kNarrow || terms.heads > 1 || terms.type != kTypeOf<A>) return true;
    // Two overlapping vectors beat a loop over columns, unless their total was only just stored.
    const bool odd = width > 4 && width != 8 && width != kNarrow;
    return odd && groups > kFewGroups && !is_near(terms.groups, terms.size);
  }

  // Each case is a loop to compile, so rows that must be widened always take a weight.
  template <class T>
  void add_unrolled(const Terms<A>& terms) const {
    with_vectors<A, kIsHalf<T> ? 1 : 4, kUnrolledVectors>(width, [&](auto lanes, auto vectors) {
      constexpr int N = lanes, K = vectors;
      if constexpr (!kIsHalf<T>) {
        if (!terms.weights) return add_vectors<T, N, K, Weights::kNone>(*this, terms);
      }
      if constexpr (N == kLanes<A> || !kIsHalf<T>) {
        if (terms.heads > 1) return add_vectors<T, N, K, Weights::kEachHead>(*this, terms);
      }
      add_vectors<T, N, K, Weights::kOne>(*this, terms);
    });
  }

  // Sums rows of K vectors of N columns. The last overlaps the one before it, so all are read
  // before any is written.
  template <class T, int N, int K, Weights kWeights>
  __attribute__((noinline)) static void add_vectors(const Accumulators& self,
                                                    const Terms<A> terms) {
    constexpr int kBytes = K * N * sizeof(A);
    constexpr bool kUsual = kSpecialises && !kIsHalf<T> && kWeights != Weights::kEachHead;
    A* const totals = self.totals;
    uint8_t* const ticks = self.ticks;
    const int64_t width = self.width;
    const auto at = [width](int k) JSEGMENT_LAMBDA { return k < K - 1 ? k * N : width - N; };
    const bool weighted = kWeights == Weights::kOne && (!kIsHalf<T> || terms.weights);
    HeadWeights<A, N, K> weights;
    if constexpr (kWeights == Weights::kEachHead)
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { weights.place(k, at(k), terms.head_width); });
    const auto add_edge = [&](int64_t i, int64_t group, const T* row) JSEGMENT_LAMBDA {
      A* total = totals + group * width;
      Register<A, N> sums[K];
      const auto add = [&](int k, auto weight) JSEGMENT_LAMBDA {
        sums[k] = load<A, N>(total + at(k)) + load<A, N>(row + at(k)) * weight;
      };
      if constexpr (kWeights == Weights::kEachHead) {
        prefetch_list(terms.weights + i * terms.heads);
        weights.for_vectors(terms.weights + i * terms.heads, add);
      } else {
        unrolled<K>([&](int k) JSEGMENT_LAMBDA { add(k, weighted ? terms.weights[i] : A{1}); });
      }
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { store<A, N>(total + at(k), sums[k]); });
      self.tick(ticks, group);
    };
    constexpr int kTurn = kUsual && kBytes <= kUnrolledRowBytes ? 4 : 1;
    for_edges<kTurn, (kBytes + 63) / 64, false, T>(self, terms, width, add_edge);
  }

  template <class T, bool kWeighted>
  static void add_wide(const Accumulators& self, const Terms<A> terms) {
    const int32_t* const groups = terms.groups;
    A* const totals = self.totals;
    uint8_t* const ticks = self.ticks;
    const bool counted = self.counted;
    const int64_t width = self.width, lead = rows_ahead<A>(width);
    for (int64_t i = 0; i < terms.size; ++i) {
      const int64_t next = (int64_t{groups[i + lead]} - groups[i]) * width * sizeof(A);
      terms.template combine_into<Combine, T, kWeighted>(
          totals + groups[i] * width, width, i, lead,
          [=](A* total) JSEGMENT_LAMBDA { prefetch(total, next, 1); });
      if (kSpills || counted) self.tick(ticks, groups[i]);
    }
  }
};

}  // namespace jsegment
