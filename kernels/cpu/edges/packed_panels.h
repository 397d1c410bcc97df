// Gathers wide rows a few columns at a time, from a dense copy of those columns.
#pragma once

#include <functional>

#include "call.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

// The copy stays in a cache that the whole table would overflow, and its rows start on cache lines.
// To read the same columns in place gains little, since they fall on a few of the cache's sets.
class PackedPanels {
 public:
  explicit PackedPanels(const Job& job);

  // There is only one if the job gathers nothing, or its heads or its rows do not suit.
  int64_t count() const { return count_; }

  int64_t rows() const { return rows_; }
  int64_t table_bytes() const { return rows_ * job_.width * bytes_of(job_[role_].type); }

  // Whether the edges meet so many of the rows that the cache would not hold them as they are.
  bool edges_spread() const;

  // Calls body(panel) on each in turn. Stops, and returns false, if that does.
  bool for_each(Pool& pool, const std::function<bool(const Job&)>& body) const;

 private:
  const Job& job_;
  const Role role_;  // The operand that is gathered.
  const int64_t rows_;
  int64_t unit_ = 1;  // Panels are cut at multiples of this many columns.
  int64_t count_ = 1;
};

}  // namespace jsegment
