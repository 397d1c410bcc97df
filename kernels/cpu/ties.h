// Which elements share the gradient of a maximum or a minimum.
#pragma once

#include <cmath>

#include "call.h"
#include "cpu/simd.h"

namespace jsegment {

// Both are symmetric, and take scalars or vectors.
template <class V>
JSEGMENT_INLINE auto are_equal(V a, V b) {
  return (a == b) | ((a != a) & (b != b));
}

// For no tolerance, pass a negative one: a subnormal difference would be read as zero.
template <class V, class P>
JSEGMENT_INLINE auto are_close(V a, V b, P tolerance) {
  if constexpr (std::is_arithmetic_v<V>) {
    return are_equal(a, b) | (std::abs(a - b) <= tolerance);
  } else {
    return are_equal(a, b) | ((V)((decltype(a < b))(a - b) & INT32_MAX) <= tolerance);
  }
}

// The two matrices that a sweep compares. Of the probe and the center, one has a row for each group
// and the other is gathered. Both have the stride of the terms.
struct Ties {
  const float *of_groups = nullptr, *gathered = nullptr;
  float tolerance = 0;

  Ties() = default;
  explicit Ties(const Job& job)
      : of_groups(job[job.by_ids() ? kCenter : kProbe].as<float>()),
        gathered(job[job.by_ids() ? kProbe : kCenter].as<float>()),
        tolerance(job.tolerance) {}

  explicit operator bool() const { return gathered; }
};

}  // namespace jsegment
