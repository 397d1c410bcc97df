// Copies a reduction's lists in the order of their groups, so that it runs as sorted edges do.
#pragma once

#include <optional>

#include "cpu/counting_sort.h"

namespace jsegment {

// Each list is copied in a pass of its own, during which it stays in the cache. To read them
// through the sort between the table's rows, which push them out, took twice as long.
class SortedCopy {
 public:
  // Whether it and a sorted reduction cost less than a scatter.
  static bool pays(const Job& job);

  // It sorts the edges itself unless the job has their sort. Some edge must count.
  SortedCopy(const Job& job, Pool& pool);

  // The same terms, which are sorted unless the job's sort was not theirs.
  const Job& job() const { return job_; }
  // The edge that each came from. An entry of the job's own sort may be anything.
  const int32_t* order() const { return order_; }

 private:
  Job job_;
  std::optional<CountingSort> own_sort_;
  const Scratch<char> lists_;
  const int32_t* order_;
};

}  // namespace jsegment
