#include "cpu/sorted_dots.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/lists.h"
#include "cpu/rows.h"

namespace jsegment {
namespace {

// Moves the results whose edge is owned.
template <class Bytes>
void move_owned(const int32_t* order, int64_t size, Range owned, const char* from, Bytes bytes,
                char* to) {
  for (int64_t first = 0; first < size; first += kBlock) {
    const int length = std::min<int64_t>(kBlock, size - first);
    int32_t edges[kBlock + kAhead], places[kBlock + kAhead];
    const int32_t* list = order + first;
    if (first + length + kIdLanes > size) list = std::copy_n(list, length, edges) - length;
    int kept = 0;
    for (int i = 0; i < length; i += kIdLanes) {
      prefetch_list(order + first + i);
      const Ints some = ints(list + i);
      const unsigned keep = within(some, owned) & first_lanes(length - i);
      compress(edges + kept, some, keep);
      compress(places + kept, ints(Index::from(0).list + i), keep);
      kept += __builtin_popcount(keep);
    }
    std::fill_n(edges + kept, kAhead, 0);
    for (int i = 0; i < kept; ++i) {
      prefetch(to, int64_t{edges[i + kAhead]} * bytes, 1);
      std::memcpy(to + int64_t{edges[i]} * bytes, from + (first + places[i]) * bytes, bytes);
    }
  }
}

}  // namespace

// The two ends are alike, so the one with a known sort is the ids.
Job as_reduction(Job job) {
  if (job[kIndicesOrder] && !job[kIdsOrder]) {
    std::swap(job.arrays[kIds], job.arrays[kIndices]);
    std::swap(job.arrays[kIdsOrder], job.arrays[kIndicesOrder]);
    std::swap(job.arrays[kSegments], job.arrays[kTable]);
    std::swap(job.num_segments, job.table_rows);
  }
  job.slot = Slot::kSegments;
  return job;
}

bool sorting_dots_pays(const Job& given) {
  if (!given[kIndices] || given[kOut].stride * given.head_width != given.width) return false;
  const Job job = as_reduction(given);
  const int64_t row = job.width * bytes_of(job[kTable].type);
  const int64_t tables = (job.table_rows + job.num_segments) * row;
  const bool far = tables > kFarDotBytes;
  if (row < kDotRowBytes / (far ? 2 : 1) || tables <= kCachedBytes ||
      job.edges < kRunToCopy * job.num_segments + kBlock ||
      job[kOut].row_bytes() > most_moved_bytes(job.width)) {
    return false;
  }
  // Edges that keep to a few rows at either end find them in the cache as it is.
  return !starts_near(job, kIds) && !starts_near(job, kIndices);
}

// Each thread reads the whole sort and writes a range of its own, so no two share a cache line.
template <class A>
void put_back(const SortedCopy& copy, const Job& job, Pool& pool) {
  Job results = job;
  results.width = job[kOut].stride;
  const Output<A> output(results);
  pool.for_ranges(job.edges, job.edges / pool.threads() + 1, [&](int64_t begin, int64_t end) {
    output.fill({begin, end});
    with_bytes(job[kOut].row_bytes(), [&](auto bytes) {
      move_owned(copy.order(), copy.job().edges, {begin, end}, copy.results(), bytes,
                 job[kOut].data);
    });
  });
}

template void put_back<float>(const SortedCopy&, const Job&, Pool&);
template void put_back<double>(const SortedCopy&, const Job&, Pool&);
template void put_back<int32_t>(const SortedCopy&, const Job&, Pool&);

}  // namespace jsegment
