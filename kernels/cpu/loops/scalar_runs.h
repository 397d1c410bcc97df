// The inner loop for sorted scalars, where the vectors lie along the run.
#pragma once

#include <algorithm>

#include "cpu/edges/terms.h"
#include "cpu/vectors/combine.h"

namespace jsegment {

// totals[r] becomes the reduction of the values from start[r] to start[r + 1].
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

}  // namespace jsegment
