// The inner loop for edges in any order: a running total in memory for each group.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/combine.h"
#include "cpu/terms.h"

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
//
// Where only the laps matter, a *cell* of neighbouring groups shares one count. A few counts stay
// in the first cache, where one for each group would double the misses of a narrow row.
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
  bool cached;   // Whether the totals are few enough to stay in the cache.
  bool streams;  // Whether consecutive rows are too many for that, and need a prefetch.
  int64_t groups;
  int cell_bits;  // 0, or shared_bits(width).
  mutable bool any_lap = false;

  static constexpr int shared_bits(int64_t width) { return width == 1 ? 4 : 2; }

  void reset(Range groups) const {
    set(totals + groups.begin * width, Combine::template kIdentity<A>, groups.size() * width);
  }

  void reset(const int32_t* groups, int size) const {
    with_width(width, [&](auto columns) {
      for (int i = 0; i < size; ++i) {
        prefetch(totals, int64_t{groups[i + kAhead]} * columns * sizeof(A), 1);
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
        constexpr Count kLeast = kSpills ? Count::kCells : Count::kNone;
        if (terms.weights && (kSpills ? cell_bits : !counted))
          return add_narrow<kLeast, Sum, true>(*this, terms, columns);
        if (terms.weights) return add_narrow<Count::kGroups, Sum, true>(*this, terms, columns);
      }
      if constexpr (kIsExtreme<Combine>) {
        if (all_beat_identity(terms)) {
          using Quick = typename Combine::OfNumbers;
          return add_narrow<Count::kNone, Quick>(*this, terms, columns);
        }
      }
      if constexpr (kSpills) {
        if (cell_bits) return add_narrow<Count::kCells>(*this, terms, columns);
      } else {
        if (!counted) return add_narrow<Count::kNone>(*this, terms, columns);
      }
      add_narrow<Count::kGroups>(*this, terms, columns);
    };
    width == kNarrow ? add_columns(Int<kNarrow>{}) : with_width(width, add_columns);
  }

  // Adds a cell's earlier laps to the totals of its groups that are in a range.
  void close_laps(int64_t number, Range range) const {
    if constexpr (kSpills) {
      const Range own = cell(number);
      const int64_t begin = std::max(own.begin, range.begin), end = std::min(own.end, range.end);
      const double* from = spill(number) + (begin - own.begin) * width;
      A* to = totals + begin * width;
#pragma omp simd
      for (int64_t c = 0; c < (end - begin) * width; ++c) to[c] += from[c];
    }
  }

  // Whether a group has a term. One whose total has left the identity has, counted or not.
  static bool occupied(int32_t count, A total) {
    return (count != 0) | (total != Combine::template kIdentity<A>);
  }

 private:
  enum class Count { kNone, kGroups, kCells };

  Range cell(int64_t number) const {
    return {number << cell_bits, std::min(groups, (number + 1) << cell_bits)};
  }

  double* spill(int64_t number) const {
    return spills->sums + laps[number].spill * (width << cell_bits);
  }

  __attribute__((noinline)) void end_lap(int64_t number) const {
    const bool first = !ticks[number];
    any_lap = true;
    ticks[number] = 1;
    laps[number].terms = (first ? 0 : laps[number].terms) + kLap;
    if constexpr (kSpills) {
      if (first) laps[number].spill = spills->used.fetch_add(1, std::memory_order_relaxed);
      const Range range = cell(number);
      A* from = totals + range.begin * width;
      double* to = spill(number);
      for_columns<double>(range.size() * width, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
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

  // The loops copy what they use into locals: for all the compiler knows, a store to a byte could
  // change anything else.
  template <Count kCount, class Step = Combine, bool kWeighted = false, class Width>
  __attribute__((noinline)) static void add_narrow(const Accumulators& self, const Terms<A> terms,
                                                   Width width) {
    const int32_t* const groups = terms.groups;
    constexpr int kStep = 16;
    const int bits =
        kCount == Count::kCells ? shared_bits(std::is_same_v<Width, Int<1>> ? 1 : 2) : 0;
    A* const totals = self.totals;
    uint8_t* const ticks = self.ticks;
    const A* const data = static_cast<const A*>(terms.data);
    const auto add = [&](int64_t group, const A* row, A weight = 1) JSEGMENT_LAMBDA {
      A* total = totals + group * width;
      // On scalars, an extreme's test for NaN would become a branch, and its sign would pass
      // through an integer register.
      if constexpr (std::is_same_v<Width, Int<1>> &&
                    (!kIsExtreme<Combine> || std::is_integral_v<A>)) {
        *total = Step::apply(*total, kWeighted ? *row * weight : *row);
      } else {
        for_columns<A>(width, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
          auto term = load<A, lanes>(row + c);
          if constexpr (kWeighted) term *= weight;
          store<A, lanes>(total + c, Step::apply(load<A, lanes>(total + c), term));
        });
      }
      if constexpr (kCount != Count::kNone) self.tick(ticks, group >> bits);
    };
    const auto expect = [&](int64_t group) JSEGMENT_LAMBDA {
      prefetch(totals, group * width * sizeof(A), 1);
      // Such a total may end in the next cache line.
      if (width & (width - 1)) prefetch(totals + width - 1, group * width * sizeof(A), 1);
      if constexpr (kCount == Count::kGroups) prefetch(ticks, group, 1);
    };
    int64_t i = 0;
    if (!kWeighted && terms.consecutive && terms.stride == width) {
      const int64_t lead = far_totals_ahead();
      for (const bool cached = self.cached, streams = self.streams; i + kStep <= terms.size;
           i += kStep) {
        prefetch(groups + i, kStreamAhead, 1);
        const A* const rows = data + i * width;
        const int64_t bytes = kStep * width * sizeof(A);
        if (cached) {
          if (streams) prefetch(rows, kStreamAhead, bytes);
#pragma GCC unroll 1
          for (int j = 0; j < kStep; j += kStep / 2) {
            int64_t list[kStep / 2];
            unrolled<kStep / 2>([&](int k) JSEGMENT_LAMBDA { list[k] = groups[i + j + k]; });
            unrolled<kStep / 2>([&](int k)
                                    JSEGMENT_LAMBDA { add(list[k], rows + (j + k) * width); });
          }
        } else {
          prefetch<true>(rows, std::max(kStreamAhead / 2, 2 * bytes), bytes);
          for (int64_t j = i; j < i + kStep; ++j) {
            expect(groups[j + lead]);
            add(groups[j], data + j * width);
          }
        }
      }
    }
    const int32_t* const list = terms.list;
    const int64_t stride = terms.stride, size = terms.size;
    const auto add_listed = [&, weights = terms.weights](int64_t j) JSEGMENT_LAMBDA {
      add(groups[j], data + list[j] * stride, kWeighted ? weights[j] : 1);
    };
    if constexpr (kSpills && kVectorBytes > 16 && !std::is_integral_v<Width> &&
                  !std::is_same_v<Width, Int<1>>) {
      // The gradient of sorted edges comes back to one row, which needs only a hint now and then.
      const bool repeats =
          !terms.consecutive && self.groups <= kUnrolledGroups && is_near(list, size);
      const int64_t bytes = width * sizeof(A);
      const Cache cache = self.groups * bytes > kCachedTableBytes ? Cache::kFirst : Cache::kNone;
      for (constexpr int kTurn = 8; repeats && i + kTurn <= size; i += kTurn) {
        terms.expect_lists(i, kWeighted);
        prefetch(data, list[i + kAhead] * stride * sizeof(A), 1);
        prefetch_rows<kTurn>(cache, totals, groups + i + kAhead / 2, bytes, Int<1>{});
        unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA { add_listed(i + k); });
      }
    }
    const uintptr_t later = reinterpret_cast<uintptr_t>(data) + terms.consecutive * kStreamAhead;
    const int64_t reach = (self.groups * width + terms.rows * stride) * sizeof(A);
    const bool hints = reach > kCachedTableBytes;
    while (i < size) {
      terms.expect_lists(i, kWeighted);
      for (const int64_t end = std::min(size, i + kStep); i < end; ++i) {
        if (hints) {
          expect(groups[i + kAhead]);
          prefetch(reinterpret_cast<const A*>(later), list[i + kAhead / 2] * stride * sizeof(A), 1);
        }
        add_listed(i);
      }
    }
  }

  bool unrolls(const Terms<A>& terms) const {
    if (width > kScatteredVectors * kLanes<A>) return false;
    if (width > kNarrow || terms.heads > 1 || terms.type != kTypeOf<A>) return true;
    // Two overlapping vectors beat a loop over columns, unless their total was only just stored.
    const bool odd = width > 4 && width != 8 && width != kNarrow;
    return odd && groups > kFewGroups && !is_near(terms.groups, terms.size);
  }

  // Each case is a loop to compile, so rows that must be widened always take a weight.
  template <class T>
  void add_unrolled(const Terms<A>& terms) const {
    with_vectors<A, kIsHalf<T> ? 1 : 4, kScatteredVectors>(width, [&](auto lanes, auto vectors) {
      constexpr int N = lanes, K = vectors;
      if constexpr (!kIsHalf<T> && N == kLanes<A> && kMayHalve<K>) {
        if (ends_in_half<K>(width) && terms.heads == 1) {
          if (!terms.weights) return add_vectors<T, N, K, Weights::kNone, true>(*this, terms);
          return add_vectors<T, N, K, Weights::kOne, true>(*this, terms);
        }
      }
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
  // before any is written. It may be kHalved.
  template <class T, int N, int K, Weights kWeights, bool kHalved = false>
  __attribute__((noinline)) static void add_vectors(const Accumulators& self,
                                                    const Terms<A> terms) {
    constexpr int kBytes = K * N * sizeof(A);
    constexpr Int<(kBytes + 63) / 64> kLines;
    constexpr Int<(K * N * sizeof(T) + 63) / 64> kRowLines;
    A* const totals = self.totals;
    uint8_t* const ticks = self.ticks;
    const T* const data = static_cast<const T*>(terms.data);
    const int32_t *const groups = terms.groups, *const list = terms.list;
    const int64_t width = self.width, size = terms.size;
    const int bits = (K - 1) * N < kNarrow ? self.cell_bits : 0;
    // Sorted ids come back to one row, and need no hint.
    const bool repeats = !terms.consecutive && is_near(list, size);
    const int64_t reach = self.groups + (terms.consecutive || repeats ? 0 : terms.rows);
    const int early = rows_ahead_of_pair(reach * width * sizeof(A), kBytes);
    const int64_t total_bytes = width * sizeof(A), row_bytes = terms.stride * sizeof(T);
    const bool straddles =
        reach * total_bytes > kFarTableBytes &&
        (can_straddle(totals, total_bytes, total_bytes, kLines) ||
         (reach > self.groups && can_straddle(data, row_bytes, width * sizeof(T), kRowLines)));
    // A long stream is asked for in any case.
    const int64_t lead = straddles && kLines == 1 ? kAhead : early ? early : kAhead / 2;
    const Cache for_totals = cache_for(early);
    const Cache for_rows = cache_for(terms.consecutive ? self.streams : early && !repeats);
    const auto at = [width](int k) JSEGMENT_LAMBDA {
      return k < K - 1 ? k * N : width - (kHalved ? N / 2 : N);
    };
    const bool weighted = kWeights == Weights::kOne && (!kIsHalf<T> || terms.weights);
    HeadWeights<A, N, K> weights;
    if constexpr (kWeights == Weights::kEachHead)
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { weights.place(k, at(k), terms.head_width); });
    const auto add_edge = [&](int64_t i) JSEGMENT_LAMBDA {
      const int64_t group = groups[i];
      const T* row = data + list[i] * terms.stride;
      A* total = totals + group * width;
      Register<A, N> sums[K];
      const auto add = [&](int k, auto weight) JSEGMENT_LAMBDA {
        const auto read = [&](const auto* from) JSEGMENT_LAMBDA {
          return load_of_row<kHalved, A, N>(from + at(k), k == K - 1);
        };
        sums[k] = read(total) + read(row) * weight;
      };
      if constexpr (kWeights == Weights::kEachHead) {
        prefetch_list(terms.weights + i * terms.heads);
        weights.for_vectors(terms.weights + i * terms.heads, add);
      } else {
        unrolled<K>([&](int k) JSEGMENT_LAMBDA { add(k, weighted ? terms.weights[i] : A{1}); });
      }
      unrolled<K>([&](int k) JSEGMENT_LAMBDA {
        store_of_row<kHalved, A, N>(total + at(k), k == K - 1, sums[k]);
      });
      self.tick(ticks, group >> bits);
    };
    int64_t i = 0;
    if constexpr (!kIsHalf<T> && kWeights != Weights::kEachHead && kVectorBytes > 16 &&
                  kBytes <= kUnrolledRowBytes) {
      // Hints that come together would hold up those for a stream of rows.
      const bool in_turns = !straddles && (!terms.consecutive || for_totals == Cache::kNone);
      for (constexpr int kTurn = 4; in_turns && i + kTurn <= size; i += kTurn) {
        if (i % kPiece == 0) terms.expect_lists(i, weighted);
        prefetch_rows<kTurn>(for_totals, totals, groups + i + lead, total_bytes, kLines);
        prefetch_rows<kTurn>(for_rows, data, list + i + lead, row_bytes, kRowLines);
        unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA { add_edge(i + k); });
      }
    }
    while (i < size) {
      terms.expect_lists(i, weighted);
      for (const int64_t end = std::min(size, i + kPiece); i < end; ++i) {
        prefetch_row(for_totals, totals, groups[i + lead] * total_bytes, kLines);
        prefetch_row(for_rows, data, list[i + lead] * row_bytes, kRowLines);
        if (__builtin_expect(straddles, 0)) {
          prefetch(totals + width - 1, groups[i + lead] * total_bytes, 1);
          prefetch(data + width - 1, list[i + lead] * row_bytes, 1);
        }
        add_edge(i);
      }
    }
  }

  template <class T, bool kWeighted>
  static void add_wide(const Accumulators& self, const Terms<A> terms) {
    const int32_t* const groups = terms.groups;
    A* const totals = self.totals;
    uint8_t* const ticks = self.ticks;
    const bool counted = self.counted;
    const int bits = self.cell_bits;
    const int64_t width = self.width, lead = rows_ahead<A>(width);
    for (int64_t i = 0; i < terms.size; ++i) {
      const int64_t next = (int64_t{groups[i + lead]} - groups[i]) * width * sizeof(A);
      terms.template combine_into<Combine, T, kWeighted>(
          totals + groups[i] * width, width, i, lead,
          [=](A* total) JSEGMENT_LAMBDA { prefetch(total, next, 1); });
      if (kSpills || counted) self.tick(ticks, groups[i] >> bits);
    }
  }
};

}  // namespace jsegment
