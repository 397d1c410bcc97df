// The CPU kernels. A is the accumulator: float, double or int32_t.
#pragma once

#include "call.h"
#include "cpu/pool.h"
#include "cpu/tuning.h"

namespace jsegment {

void run(const Call& call, Pool& pool);

// Runs the two calls that give a weighted gather's gradients, in one pass where that is faster.
void run_pair(const Call& table, const Call& weights, Pool& pool);

// Reduces edges whose groups never decrease. Returns false, with the output in any state, if they
// do.
template <class A>
bool reduce_sorted(const Job& job, Pool& pool);

// Reduces edges in any order.
template <class A>
void reduce_scattered(const Job& job, Pool& pool);

// How many ranges of edges get totals of their own in a scatter. It depends on the shapes alone.
int64_t count_parts(const Job& job);

// Writes each edge's term to its own row.
template <class A>
void map_rows(const Job& job, Pool& pool);

// Sums each edge's term over the columns of each head.
template <class A>
void dot_rows(const Job& job, Pool& pool);

// Op::kCumsum and Op::kOthers, where a row's result depends on the other rows of its segment.
template <class A>
void scan_rows(const Job& job, Pool& pool);

// Op::kMoments, of float32 scalars.
void scalar_moments(const Job& job, Pool& pool);

// Op::kRank and Op::kTop. Here A is the accumulator of the probe.
template <class A>
void select_ranks(const Job& job, Pool& pool);

// Op::kTop, with a probe of at most 32 bits or with none. Each edge costs as much as the depth.
template <class A>
void stream_top(const Job& job, Pool& pool);

}  // namespace jsegment
