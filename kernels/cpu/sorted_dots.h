// Takes the dot products of shuffled edges in the order of one end, whose rows are then read once
// each and not once for each edge.
#pragma once

#include "cpu/sorted_copy.h"

namespace jsegment {

class SortedDots {
 public:
  // Whether that saves more than it costs to copy the lists and to put the results back.
  static bool pays(const Job& job);

  SortedDots(const Job& job, Pool& pool);

  // The same edges in order, with a buffer for their results.
  const Job& job() const { return sorted_; }

  const SortedCopy& copy() const { return copy_; }

 private:
  const SortedCopy copy_;
  Job sorted_;
};

// Moves a copy's results to their own edges in the job's output, and fills the padding.
template <class A>
void put_back(const SortedCopy& copy, const Job& job, Pool& pool);

}  // namespace jsegment
