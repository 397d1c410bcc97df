#include "cpu/edges/buckets.h"

#include <algorithm>
#include <numeric>

#include "cpu/edges/panel.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

bool packs(const Job& job, int bits) { return job.others() <= int64_t{1} << (32 - bits); }

// Up to kMostBuckets, more buckets cost less than another word in each record.
int choose_bits(const Job& job) {
  const int64_t wanted =
      std::max(kFewestBuckets, std::min(job.edges / kBucketEdges, job.groups() / (kFewGroups / 2)));
  int bits = 1;
  while (parts_of(job.groups(), int64_t{1} << bits) > kMostBuckets) ++bits;
  while (job.groups() >> (bits + 1) >= wanted && packs(job, bits + 1) == packs(job, bits)) ++bits;
  return bits;
}

// Makes the record of each edge, and finds its bucket.
template <class R>
void stage(const Job& job, const Block& block, Cargo cargo, int bits, R* records,
           uint16_t* buckets) {
  const Index other = job.by_ids() ? block.row : block.segment;
  Index carried = block.edge;
  Buffer<int32_t> buffer;
  if (cargo == Cargo::kWeight) {
    const Array words = list_at(job[kWeights].as<int32_t>());
    carried = Index::of(fetch(words, block.edge, block.size, 1, buffer.data));
  }
  const int32_t *groups = block.groups(job), *others = other.list, *cargoes = carried.list;
  const uint32_t first_other = other.first, first_cargo = carried.first;
  const int64_t size = block.size;
#pragma omp simd
  for (int64_t i = 0; i < size; ++i) {
    buckets[i] = groups[i] >> bits;
    records[i].set(groups[i], first_other + others[i], first_cargo + cargoes[i], bits);
  }
}

}  // namespace

Buckets::Buckets(const Job& job, Cargo cargo)
    : job_(job),
      cargo_(cargo),
      bits_(choose_bits(job)),
      packed_(packs(job, bits_)),
      count_(parts_of(job.groups(), int64_t{1} << bits_)),
      batch_edges_(std::min(job.edges, std::max(2 * kBucketEdges, count_ * kFewestChunkEdges))),
      batches_(parts_of(job.edges, batch_edges_)),
      bounds_(batches_ * (count_ + 1)),
      starts_(count_) {}

void Buckets::deal(int32_t* room, Pool& pool) {
  room_ = room;
  with_record([&](auto record) {
    const int64_t step = batches_ / (kTasksPerThread * pool.threads()) + 1;
    pool.for_ranges(batches_, step, [&](int64_t begin, int64_t end) {
      const Scratch<decltype(record)> staged(batch_edges_);
      const Scratch<uint16_t> buckets(batch_edges_);
      for (int64_t batch = begin; batch < end; ++batch)
        deal_batch(batch, staged.get(), buckets.get());
    });
  });
  for (int64_t batch = 0; batch < batches_; ++batch) {
    for (int64_t bucket = 0; bucket < count_; ++bucket)
      starts_[bucket] += share(batch, bucket).begin - share(batch, 0).begin;
  }
}

template <class R>
void Buckets::deal_batch(int64_t batch, R* staged, uint16_t* buckets) {
  const int64_t begin = batch * batch_edges_, end = std::min(job_.edges, begin + batch_edges_);
  EdgeReader reader(job_);
  int32_t next[kMostBuckets + 1];
  std::fill_n(next, count_ + 1, 0);
  int64_t size = 0;
  for (int64_t position = begin; position < end; position += kBlock) {
    const Block block = reader.read(position, end);
    stage(job_, block, cargo_, bits_, staged + size, buckets + size);
    const auto count = [&](int64_t i) JSEGMENT_LAMBDA { ++next[buckets[size + i]]; };
    int64_t i = 0;
    for (; i + kPiece <= block.size; i += kPiece) {
      prefetch_list(block.segment.list + i);
      prefetch_list(block.row.list + i);
      if (cargo_ == Cargo::kWeight) prefetch_list(job_[kWeights].as<int32_t>() + position + i);
      unrolled<kPiece>([&](int k) JSEGMENT_LAMBDA { count(i + k); });
    }
    for (; i < block.size; ++i) count(i);
    size += block.size;
  }
  std::exclusive_scan(next, next + count_ + 1, next, static_cast<int32_t>(begin));
  std::copy_n(next, count_ + 1, bounds_.data() + batch * (count_ + 1));

  R* const records = reinterpret_cast<R*>(room_);
#pragma GCC unroll 8
  for (int64_t i = 0; i < size; ++i) {
    R* const to = records + next[buckets[i]]++;
    prefetch(to, 64, 1);
    *to = staged[i];
  }
}

}  // namespace jsegment
