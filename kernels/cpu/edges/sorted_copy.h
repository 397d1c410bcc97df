// Copies a reduction's lists in the order of their groups, so that it runs as sorted edges do.
#pragma once

#include <optional>

#include "cpu/edges/counting_sort.h"

namespace jsegment {

// The bytes of weights that an edge has.
inline int64_t weight_bytes(const Job& job) {
  return job[kWeights].row_bytes() + job[kProbeWeights].row_bytes();
}

// Whether the job has a sort of its own, and lists that are short enough to read in that order.
bool follows_known_sort(const Job& job);

// Each list that is read through a sort has a pass of its own, during which it stays in the cache.
// To read them between the table's rows, which push them out, took twice as long.
class SortedCopy {
 public:
  // It sorts the edges itself unless the job's own sort is quicker. If no edge counts, the copy has
  // none. A caller that computes a result for each edge asks for its bytes.
  SortedCopy(const Job& job, int64_t result_bytes, Pool& pool);

  // The same terms, which are sorted unless the job's sort was not theirs.
  const Job& job() const { return job_; }

  // With results: their room, and a function that moves them to their own edges in a job's output,
  // and fills the padding.
  char* results() const { return room_; }
  void put_back(const Job& job, Pool& pool) const;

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
