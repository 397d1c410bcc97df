// The inner loops for sorted edges: each run of rows is reduced in registers and written once.
#pragma once

#include <algorithm>

#include "cpu/combine.h"
#include "cpu/terms.h"

namespace jsegment {

// Rows of more than K - 2 and at most K vectors of N columns. A vector that would pass the end of
// the row is moved back and overlaps its neighbour, so that no width needs a mask.
template <class Combine, class T, bool kWeighted, int N, int K, class A>
void reduce_in_registers(const Terms<A> terms, int width, const int32_t* start, int runs,
                         A* totals) {
  using V = Register<A, N>;
  const V identity = splat<V>(Combine::template kIdentity<A>);
  const T* data = static_cast<const T*>(terms.data);
  int64_t at[K], head[K];
  unrolled<K>([&](int k) JSEGMENT_LAMBDA {
    at[k] = k < std::max(1, K - 2) ? k * N : std::min(k * N, width - N);
    head[k] = kWeighted ? static_cast<int>(at[k]) / terms.head_width : 0;
  });
  for (int run = 0; run < runs; ++run, totals += width) {
    V outer[K], inner[K];
    unrolled<K>([&](int k) JSEGMENT_LAMBDA { outer[k] = identity; });
    for (int64_t i = start[run], end = start[run + 1]; i < end;) {
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { inner[k] = identity; });
      const int64_t stop = std::min(end, i + kPiece);
      const auto add_rows = [&](auto weigh) JSEGMENT_LAMBDA {
        for (; i < stop; ++i) {
          constexpr int kBytes = K * N * sizeof(T);
          if (kBytes < kStreamedRowBytes || !terms.consecutive)
            prefetch(data, terms.template ahead<T>(i), kBytes);
          const T* row = data + terms.list[i] * terms.stride;
          unrolled<K>([&](int k) JSEGMENT_LAMBDA {
            inner[k] = Combine::apply(inner[k], weigh(load<A, N>(row + at[k]), k));
          });
        }
      };
      if constexpr (!kWeighted) {
        add_rows([](V term, int) JSEGMENT_LAMBDA { return term; });
      } else if (terms.heads == 1) {
        add_rows([&](V term, int) JSEGMENT_LAMBDA { return term * terms.weights[i]; });
      } else {
        add_rows([&](V term, int k)
                     JSEGMENT_LAMBDA { return term * terms.weights[i * terms.heads + head[k]]; });
      }
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { outer[k] = Combine::apply(outer[k], inner[k]); });
    }
    unrolled<K>([&](int k) JSEGMENT_LAMBDA { store<A, N>(totals + at[k], outer[k]); });
  }
}

template <class Combine, class T, bool kWeighted, class A>
void reduce_wide(const Terms<A> terms, int width, const int32_t* start, int runs, A* totals) {
  constexpr int N = kLanes<A>;
  if (width == N)
    return reduce_in_registers<Combine, T, kWeighted, N, 1>(terms, width, start, runs, totals);
  if (width <= 2 * N)
    return reduce_in_registers<Combine, T, kWeighted, N, 2>(terms, width, start, runs, totals);
  if (width <= 4 * N)
    return reduce_in_registers<Combine, T, kWeighted, N, 4>(terms, width, start, runs, totals);
  if (fits_registers<A>(width))
    return reduce_in_registers<Combine, T, kWeighted, N, 8>(terms, width, start, runs, totals);
  // Several passes over a run, for a few columns each, would not read memory in order.
  const int lead = rows_ahead<A>(width);
  for (int run = 0; run < runs; ++run, totals += width) {
    set(totals, Combine::template kIdentity<A>, width);
    for (int i = start[run]; i < start[run + 1]; ++i) {
      terms.template combine_into<Combine, T, kWeighted>(totals, width, i, lead, [](A*) {});
    }
  }
}

// Rows of 2 to 2N - 1 columns.
template <class Combine, int N, class A>
void reduce_narrow(const Terms<A>& terms, int width, const int32_t* start, int runs, A* totals) {
  if constexpr (N >= 2) {
    if (width > N)
      return reduce_in_registers<Combine, A, false, N, 2>(terms, width, start, runs, totals);
    if (width == N)
      return reduce_in_registers<Combine, A, false, N, 1>(terms, width, start, runs, totals);
    reduce_narrow<Combine, N / 2>(terms, width, start, runs, totals);
  }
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
  if (width < kLanes<A>)
    return reduce_narrow<Combine, kLanes<A> / 2>(terms, width, start, runs, totals);
  with_stored<A>(terms.type, [&](auto stored) {
    using T = decltype(stored);
    if constexpr (std::is_same_v<Combine, Sum>) {
      if (terms.weights) return reduce_wide<Sum, T, true>(terms, width, start, runs, totals);
    }
    reduce_wide<Combine, T, false>(terms, width, start, runs, totals);
  });
}

}  // namespace jsegment
