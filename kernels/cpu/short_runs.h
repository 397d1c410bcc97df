// The inner loop for sorted narrow rows in short runs. A sweep would mispredict the end of each.
// This has no such branch: it stores the running total at every edge, and the last one stays. Each
// edge then waits for the one before it.
#pragma once

#include "cpu/terms.h"

namespace jsegment {

template <class A>
struct ShortRuns {
  // Reduces some edges into the rows of a dense matrix, which starts at the first edge's row. It
  // leaves the rows of empty groups alone.
  void (*add)(const Terms<A>& terms, Range edges, int64_t width, A* to);
  bool gaps;  // Whether a group between the first and the last is empty.
};

// Such rows are *dense* if they lie one after another, with no weights. Only they have a loop that
// hides the wait, without which an extreme would take too long.
template <class A>
bool is_one_vector(int64_t width) {
  return !(width & (width - 1)) && width <= kLanes<A> && width * sizeof(A) <= kDenseRowBytes;
}

// Has a loop only if the terms are sorted into several runs, their rows are in range, and it would
// beat a sweep. The job has `groups` totals of this width.
template <class Combine, class A>
ShortRuns<A> find_short_runs(const Terms<A>& terms, int64_t width, int64_t groups);

}  // namespace jsegment
