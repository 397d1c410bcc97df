// Copies a reduction's lists in the order of their groups, so that it runs as sorted edges do.
#pragma once

#include <optional>

#include "cpu/counting_sort.h"

namespace jsegment {

// Whether the groups have edges enough for any sort to pay.
inline bool has_runs_to_copy(const Job& job) {
  return job.edges >= kRunToCopy / 2 * job.groups() + kBlock;
}

// Each list that is read through a sort has a pass of its own, during which it stays in the cache.
// To read them between the table's rows, which push them out, took twice as long.
class SortedCopy {
 public:
  // Whether it and a sorted reduction cost less than a scatter.
  static bool pays(const Job& job);

  // It sorts the edges itself unless the job's own sort is quicker. Some edge must count. A caller
  // that computes a result for each edge asks for its bytes.
  SortedCopy(const Job& job, int64_t result_bytes, Pool& pool);

  // The same terms, which are sorted unless the job's sort was not theirs.
  const Job& job() const { return job_; }

  // With results: their room, and the edge that each belongs to. An entry of the job's own sort may
  // be anything.
  char* results() const { return room_; }
  const int32_t* order() const { return order_; }

 private:
  void follow_sort(const Job& job, int64_t result_bytes, Pool& pool);
  void sort(const Job& job, int64_t result_bytes, Pool& pool);
  void copy(const Job& job, Role role, Pool& pool);

  Job job_;
  std::optional<CountingSort> own_sort_;
  std::optional<Scratch<char>> lists_;
  char* room_;  // What no list has taken yet.
  const int32_t* order_;
};

}  // namespace jsegment
