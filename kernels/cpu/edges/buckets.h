// Deals edges into buckets of neighbouring groups. There are so few buckets that the place to write
// each stays in the first cache, and each is so small that it can be sorted in the second.
#pragma once

#include <vector>

#include "call.h"
#include "cpu/edges/reader.h"
#include "cpu/vectors/pool.h"
#include "cpu/vectors/prefetch.h"

namespace jsegment {

// What an edge brings along besides its two ends: nothing, its number, or a weight of four bytes.
enum class Cargo { kNone, kEdge, kWeight };

// An edge in a bucket of 2^bits groups. Its group's rank among those takes the top of the first
// word, and its other end the rest if it fits. With no indices, that end is the edge's number.
template <bool kPacked, bool kHasCargo>
struct Record {
  uint32_t words[1 + !kPacked + kHasCargo];

  JSEGMENT_INLINE void set(uint32_t group, uint32_t other, uint32_t cargo, int bits) {
    words[0] = group << (32 - bits) | (kPacked ? other : 0);
    if constexpr (!kPacked) words[1] = other;
    if constexpr (kHasCargo) words[1 + !kPacked] = cargo;
  }
  JSEGMENT_INLINE uint32_t rank(int bits) const { return words[0] >> (32 - bits); }
  JSEGMENT_INLINE uint32_t other(int bits) const {
    return kPacked ? words[0] & (UINT32_MAX >> bits) : words[!kPacked];
  }
  static constexpr bool has_cargo() { return kHasCargo; }
  JSEGMENT_INLINE uint32_t cargo() const { return words[!kPacked + kHasCargo]; }
};

// Edges keep their order within a bucket, and the padding is left out. Each *batch* of consecutive
// edges is dealt by itself, so it is read from memory once and no thread waits for another.
class Buckets {
 public:
  Buckets(const Job& job, Cargo cargo);

  // The room that the records need.
  int64_t words() const { return job_.edges * (1 + !packed_ + (cargo_ != Cargo::kNone)); }
  void deal(int32_t* room, Pool& pool);

  int bits() const { return bits_; }
  Range groups(int64_t bucket) const {
    return {bucket << bits_, std::min(job_.groups(), (bucket + 1) << bits_)};
  }
  // How many edges the buckets before this one have.
  int32_t start(int64_t bucket) const { return starts_[bucket]; }

  // Calls body(bucket), in parallel.
  template <class Body>
  void for_each(Pool& pool, const Body& body) const {
    const int64_t step = count_ * (kTaskElements / kEdgeCost) / job_.edges + 1;
    pool.for_ranges(count_, step, [&](int64_t begin, int64_t end) {
      for (int64_t bucket = begin; bucket < end; ++bucket) body(bucket);
    });
  }

  // Calls body(records, size) on the bucket's share of each batch, in order.
  template <class Body>
  void for_shares(int64_t bucket, bool cached, const Body& body) const {
    with_record([&](auto record) {
      const auto* const records = reinterpret_cast<const decltype(record)*>(room_);
      for (int64_t batch = 0; batch < batches_; ++batch) {
        if (!cached && batch + 1 < batches_) {
          const Range next = share(batch + 1, bucket);
          prefetch(records + next.begin, 0,
                   std::min<int64_t>(next.size() * sizeof record, kStreamAhead));
        }
        const Range own = share(batch, bucket);
        body(records + own.begin, own.size());
      }
    });
  }

 private:
  template <class Body>
  void with_record(const Body& body) const {
    const bool carries = cargo_ != Cargo::kNone;
    if (packed_) return carries ? body(Record<true, true>{}) : body(Record<true, false>{});
    carries ? body(Record<false, true>{}) : body(Record<false, false>{});
  }

  Range share(int64_t batch, int64_t bucket) const {
    const int32_t* bounds = bounds_.data() + batch * (count_ + 1) + bucket;
    return {bounds[0], bounds[1]};
  }

  template <class R>
  void deal_batch(int64_t batch, R* staged, uint16_t* buckets);

  const Job& job_;
  const Cargo cargo_;
  const int bits_;
  const bool packed_;
  const int64_t count_, batch_edges_, batches_;
  int32_t* room_ = nullptr;
  std::vector<int32_t> bounds_;  // For each batch, where its buckets start and the last ends.
  std::vector<int32_t> starts_;
};

}  // namespace jsegment
