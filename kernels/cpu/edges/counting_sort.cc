#include "cpu/edges/counting_sort.h"

#include <algorithm>
#include <numeric>

namespace jsegment {

CountingSort::CountingSort(const Job& job, Cargo cargo, int64_t spare_bytes, Pool& pool)
    : buckets_(job, cargo),
      length_((job.edges + kSlack + 15) / 16 * 16),
      lists_(cargo == Cargo::kNone ? 1 : 2),
      words_(lists_ * length_ + std::max(buckets_.words(), (spare_bytes + 3) / 4)),
      memory_(words_),
      starts_(job.groups() + 1) {
  prefer_huge_pages(memory_.get(), words_ * sizeof(int32_t));
  buckets_.deal(list(lists_), pool);
  buckets_.for_each(pool, [&](int64_t bucket) { sort_bucket(bucket); });
  for (int number = 0; number < lists_; ++number) std::fill_n(list(number) + size(), kSlack, 0);
}

void CountingSort::sort_bucket(int64_t bucket) {
  int32_t *const others = list(0), *const cargoes = list(1);
  const Range groups = buckets_.groups(bucket);
  // Each group's count, then its start, and at last its end, which is the next one's start.
  int32_t* const next = starts_.data() + groups.begin + 1;
  int64_t counted = buckets_.start(bucket);
  buckets_.for_shares(bucket, false, [&](const auto* records, int64_t size) JSEGMENT_LAMBDA {
    const int bits = buckets_.bits();
    const auto count = [&](int64_t i) JSEGMENT_LAMBDA { ++next[records[i].rank(bits)]; };
    int64_t i = 0;
    for (; i + kPiece <= size; i += kPiece) {
      prefetch_list(others + counted + i, 0);
      if (records->has_cargo()) prefetch_list(cargoes + counted + i, 0);
      unrolled<kPiece>([&](int k) JSEGMENT_LAMBDA { count(i + k); });
    }
    for (; i < size; ++i) count(i);
    counted += size;
  });
  std::exclusive_scan(next, next + groups.size(), next, buckets_.start(bucket));
  buckets_.for_shares(bucket, true, [&](const auto* records, int64_t size) JSEGMENT_LAMBDA {
    const int bits = buckets_.bits();
#pragma GCC unroll 4
    for (int64_t i = 0; i < size; ++i) {
      const auto record = records[i];
      const int64_t to = next[record.rank(bits)]++;
      others[to] = record.other(bits);
      if (record.has_cargo()) cargoes[to] = record.cargo();
    }
  });
}

void CountingSort::list_groups(int32_t* to, Pool& pool) const {
  buckets_.for_each(pool, [&](int64_t bucket) {
    // To write past a group's end, over those that come next, spares most a branch.
    constexpr int kStride = 32;
    const Range groups = buckets_.groups(bucket);
    const int64_t limit = starts_[groups.end] - kStride;
    for (int64_t group = groups.begin; group < groups.end; ++group) {
      const int64_t end = starts_[group + 1];
      int64_t i = starts_[group];
      if (end > limit) {
        std::fill(to + i, to + end, group);
        continue;
      }
      do {
        prefetch(to + i, kStreamAhead, kStride * sizeof *to);
        set<int32_t>(to + i, group, kStride);
      } while ((i += kStride) < end);
    }
  });
}

}  // namespace jsegment
