// The ways to reduce edges by group. A is the accumulator: float, double or int32_t.
#pragma once

#include "call.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

// Reduces edges whose groups never decrease. Returns false, with the output in any state, if they
// do.
template <class A>
bool reduce_sorted(const Job& job, Pool& pool);

// Gives both gradients of a weighted gather, from edges that are sorted by their table row. `sums`
// has the table's slot, and `dots` the weights'. They have the same edges and segments, and float32
// rows that can be held. `sums` may be some of the columns, which must come in order. Returns
// false, with the outputs in any state, if the edges are not sorted.
bool sweep_pair(const Job& sums, const Job& dots, Pool& pool);

// Reduces edges in any order.
template <class A>
void reduce_scattered(const Job& job, Pool& pool);

// The same for a float32 sum of under eight columns, with totals in double. Four columns
// leave no room for a count, so they must have no fill and no scale.
void sum_in_double(const Job& job, Pool& pool);

// How many ranges of edges get totals of their own in a scatter. It depends on the shapes alone.
int64_t count_parts(const Job& job);

}  // namespace jsegment
