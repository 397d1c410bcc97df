// Shares out the work of the kernels whose edges are independent.
#pragma once

#include "cpu/edges/reader.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

// Calls body(range of edges, their Block), in parallel.
template <class Body>
void for_blocks(const Job& job, Pool& pool, const Body& body) {
  const int64_t step = std::max(
      {int64_t{kPiece}, kTaskElements / job.width, job.edges / (kTasksPerThread * pool.threads())});
  pool.for_ranges(job.edges, step, [&](int64_t begin, int64_t end) {
    EdgeReader reader(job);
    for (int64_t at = begin; at < end; at += kBlock) {
      body(Range{at, std::min(end, at + kBlock)}, reader.read(at, end));
    }
  });
}

}  // namespace jsegment
