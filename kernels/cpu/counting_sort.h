// The stable sort of a job's edges by group. It leaves the padding out.
#pragma once

#include <vector>

#include "call.h"
#include "cpu/memory.h"
#include "cpu/pool.h"

namespace jsegment {

class CountingSort {
 public:
  CountingSort(const Job& job, Pool& pool);

  // It may be read kAhead entries past its end.
  const int32_t* order() const { return order_.get(); }
  // Where a group starts in the order. The one past the last gives its length.
  int64_t start(int64_t group) const { return starts_[group]; }

 private:
  const Scratch<int32_t> order_;
  std::vector<int32_t> starts_;
};

}  // namespace jsegment
