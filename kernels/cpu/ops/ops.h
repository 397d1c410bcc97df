// The kernels that are not reductions. A is the accumulator: float, double or int32_t.
#pragma once

#include "call.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

// Writes each edge's term to its own row.
template <class A>
void map_rows(const Job& job, Pool& pool);

// Sums each edge's term over the columns of each head. The job's columns are whole heads, or part
// of one. A later part adds to the results of those before it.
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
