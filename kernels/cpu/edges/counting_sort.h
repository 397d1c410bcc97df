// The stable sort of a job's edges by group. It leaves the padding out.
#pragma once

#include <vector>

#include "cpu/edges/buckets.h"
#include "cpu/vectors/memory.h"

namespace jsegment {

// Edges are dealt into buckets, and each of those is sorted in the cache. To write each edge
// straight to its place would miss the cache every time.
class CountingSort {
 public:
  CountingSort(const Job& job, Cargo cargo, int64_t spare_bytes, Pool& pool);

  int64_t size() const { return starts_.back(); }
  // Where a group starts in the lists. The one past the last gives their size.
  int64_t start(int64_t group) const { return starts_[group]; }

  // Each edge's other end, or its number if the job has no indices, and each edge's cargo. Both
  // may be read kSlack entries past their end.
  const int32_t* others() const { return list(0); }
  const int32_t* cargoes() const { return list(1); }

  // The caller's bytes, which start on a cache line. They held the records.
  char* spare() const { return reinterpret_cast<char*>(list(lists_)); }

  // Writes each edge's group.
  void list_groups(int32_t* to, Pool& pool) const;

 private:
  int32_t* list(int number) const { return memory_.get() + number * length_; }
  void sort_bucket(int64_t bucket);

  Buckets buckets_;
  const int64_t length_;
  const int lists_;
  const int64_t words_;
  // All in one, since glibc keeps a freed block for the next call, but gives two of half the size
  // back to the system. Their page faults would cost more than the sort.
  const Scratch<int32_t> memory_;
  std::vector<int32_t> starts_;
};

}  // namespace jsegment
