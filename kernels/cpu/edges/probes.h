// The factors that a sweep computes in registers: the ties of an extreme, and the deviations of a
// variance. Any other loop gets them through a buffer, in a pass of their own.
#pragma once

#include <algorithm>
#include <cmath>

#include "call.h"
#include "cpu/vectors/prefetch.h"

namespace jsegment {

// These take scalars or vectors.
template <class V>
JSEGMENT_INLINE auto are_equal(V a, V b) {
  return (a == b) | ((a != a) & (b != b));
}

template <class V>
JSEGMENT_INLINE V magnitude(V a) {
  if constexpr (std::is_arithmetic_v<V>) {
    return std::abs(a);
  } else {
    return (V)((decltype(a < a))a & INT32_MAX);
  }
}

// How far from its center a probe may be, and still tie.
template <class P>
class Tolerance {
 public:
  Tolerance() = default;
  explicit Tolerance(const Job& job) : most_(job.tolerance), full_from_(job.shrinks ? 1 : 0) {}

  explicit operator bool() const { return most_ > 0; }

  template <class V>
  JSEGMENT_INLINE auto admits(V x, V center) const {
    const V size = magnitude(center);
    const V limit = most_ * (size < full_from_ ? size : splat<V>(P{1}));
    // A subnormal difference is read as zero, which a limit of zero must not admit.
    return are_equal(x, center) | ((magnitude(x - center) <= limit) & (limit > 0));
  }

 private:
  P most_ = 0;
  P full_from_ = 0;  // It shrinks with a center that is smaller than this.
};

// What an edge adds, given the row that the sweep reads for it.
enum class Probing {
  kNone,
  kCount,      // The row is the probe: 1 where it ties.
  kDeviation,  // The row is the probe: its deviation, or the square of that.
  kWhereTied,  // The row, where the probe ties.
  kScaled,     // The row, times the deviation of its group's probe.
};

constexpr int kProbedLanes = std::min(8, kLanes<float>);  // Of the narrowest vector.

// Whether a sum's operands are rows of float32 that fill a vector, with no weights. Consecutive
// ones must fit in one tile: several passes, for a few columns each, would not read memory in
// order.
inline bool has_plain_rows(const Job& job) {
  if (job.op != Op::kSum || job[kWeights] || job[kProbeWeights] || job[kMask]) return false;
  for (const Role role : {kTable, kSegments, kProbe, kCenter, kOffset}) {
    if (job[role] && job[role].type != Type::kF32) return false;
  }
  return job.width >= kProbedLanes &&
         (job[kIndices] || job.width <= kUnrolledVectors * kLanes<float>);
}

// For a reduction.
inline Probing probing(const Job& job) {
  const bool ties = job.factor == Factor::kTie, deviates = job.factor == Factor::kDeviation;
  if (!(ties || deviates || job.factor == Factor::kSquare) || !has_plain_rows(job))
    return Probing::kNone;
  const bool by_ids = job.by_ids();
  const Type result = job[kOut].type;
  if (!job[kTable] && !job[kSegments] && by_ids) {
    if (ties && result == Type::kS32) return Probing::kCount;
    if (!ties && result == Type::kF32) return Probing::kDeviation;
  } else if (job[kIndices] && !job[by_ids ? kSegments : kTable] &&
             job[by_ids ? kTable : kSegments] && result == Type::kF32) {
    if (ties) return Probing::kWhereTied;
    if (deviates && !by_ids && job[kOffset]) return Probing::kScaled;
  }
  return Probing::kNone;
}

// The other matrices that such terms need. All have the stride of the rows.
struct Probes {
  Probing kind = Probing::kNone;
  const float* of_groups[2] = {};
  const float* gathered[2] = {};  // Read at the same place as the rows.
  Tolerance<float> tolerance;
  bool squares = false;
  bool by_ids = true;  // Whether the centers are those of the groups, and not gathered.

  Probes() = default;
  explicit Probes(const Job& job)
      : kind(probing(job)),
        tolerance(job),
        squares(job.factor == Factor::kSquare),
        by_ids(job.by_ids()) {
    const auto of_segments = by_ids ? of_groups : gathered;
    of_segments[0] = job[kCenter].as<float>();
    of_segments[1] = job[kOffset].as<float>();
    (by_ids ? gathered : of_groups)[0] = job[kProbe].as<float>();
  }

  explicit operator bool() const { return kind != Probing::kNone; }
  bool are_rows() const { return kind == Probing::kCount || kind == Probing::kDeviation; }
};

// Those matrices, from one column on, in vectors of N columns.
template <Probing kKind, int N>
class ProbedTile {
 public:
  JSEGMENT_INLINE ProbedTile(const Probes& probes, int64_t stride, int64_t column)
      : probes_(probes), stride_(stride), column_(column) {}

  // Turns to a group, and asks for `bytes` bytes of a later one.
  JSEGMENT_INLINE void start(int64_t group, int64_t bytes) {
    alignas(64) static constexpr float kZeros[kUnrolledVectors * kLanes<float>] = {};
    unrolled<kKind == Probing::kDeviation ? 2 : 1>([&](int k) JSEGMENT_LAMBDA {
      own_[k] = probes_.of_groups[k] ? probes_.of_groups[k] + group * stride_ + column_ : kZeros;
      prefetch(own_[k], kRowsAhead / 2 * stride_ * sizeof(float), bytes);
    });
  }

  // Calls body(matrix) for each that is gathered besides the rows.
  template <class Body>
  JSEGMENT_INLINE void for_gathered(const Body& body) const {
    constexpr int kCount = kKind == Probing::kScaled ? 2 : kKind == Probing::kWhereTied;
    unrolled<kCount>([&](int k) JSEGMENT_LAMBDA { body(probes_.gathered[k] + column_); });
  }

  // Calls body(term), where term(column) gives a vector of the terms for a row and its number.
  template <class Body>
  JSEGMENT_INLINE void with_terms(const float* row, int64_t number, const Body& body) const {
    const auto gathered = [&](int k, int64_t c) JSEGMENT_LAMBDA {
      return read(probes_.gathered[k] + number * stride_ + column_ + c);
    };
    const auto deviation = [&](int64_t c) JSEGMENT_LAMBDA {
      return read(row + c) - read(own_[0] + c) - read(own_[1] + c);
    };
    const auto where = [&](const auto& tie) JSEGMENT_LAMBDA {
      body([&](int64_t c) JSEGMENT_LAMBDA {
        if constexpr (kKind == Probing::kCount) {
          return -tie(read(row + c), read(own_[0] + c));
        } else {
          return tie(gathered(0, c), read(own_[0] + c)) ? read(row + c) : V{};
        }
      });
    };
    if constexpr (kKind == Probing::kScaled) {
      body([&](int64_t c) JSEGMENT_LAMBDA {
        return read(row + c) * (read(own_[0] + c) - gathered(0, c) - gathered(1, c));
      });
    } else if constexpr (kKind == Probing::kDeviation) {
      if (!probes_.squares) return body(deviation);
      body([&](int64_t c) JSEGMENT_LAMBDA { return deviation(c) * deviation(c); });
    } else if (probes_.tolerance) {
      const bool by_ids = kKind == Probing::kCount || probes_.by_ids;
      where([&](V other, V own) JSEGMENT_LAMBDA {
        return probes_.tolerance.admits(by_ids ? other : own, by_ids ? own : other);
      });
    } else {
      where([](V a, V b) JSEGMENT_LAMBDA { return are_equal(a, b); });
    }
  }

 private:
  using V = Register<float, N>;
  static JSEGMENT_INLINE V read(const float* from) { return load<float, N>(from); }

  const Probes probes_;
  const int64_t stride_, column_;
  const float* own_[2];
};

}  // namespace jsegment
