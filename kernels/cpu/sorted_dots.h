// Takes the dot products of shuffled edges in the order of one end, whose rows are then read once
// each and not once for each edge.
#pragma once

#include "cpu/sorted_copy.h"

namespace jsegment {

// Whether that saves more than it costs to copy the lists and to put the results back.
bool sorting_dots_pays(const Job& job);

// The reduction whose copy has the same edges in order.
Job as_reduction(Job job);

// Moves a copy's results to their own edges in the job's output, and fills the padding.
template <class A>
void put_back(const SortedCopy& copy, const Job& job, Pool& pool);

}  // namespace jsegment
