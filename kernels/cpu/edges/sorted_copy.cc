#include "cpu/edges/sorted_copy.h"

#include <algorithm>
#include <cstring>

#include "cpu/edges/lists.h"
#include "cpu/edges/reader.h"
#include "cpu/edges/rows.h"
#include "cpu/vectors/prefetch.h"

namespace jsegment {
namespace {

// One weight is cheaper to carry through a sort than to find afterwards.
bool carries_weight(const Job& job) {
  return job[kWeights].row_bytes() == 4 && !job[kProbeWeights];
}

// The room for each list, which makes the next start on a cache line.
int64_t padded_edges(const Job& job) { return (job.edges + 63) / 64 * 64; }

// A sort, whose entries may be anything.
struct Order {
  const int32_t* list;
  int64_t size, edges;

  int64_t operator[](int64_t i) const { return std::min<uint32_t>(list[i], edges - 1); }
};

template <class Bytes>
void copy_entries(const Order order, Range range, const char* from, Bytes bytes, char* to) {
  constexpr int64_t kLead = 2 * kFarRowsAhead;
  const auto copy = [=](int64_t i) JSEGMENT_LAMBDA {
    std::memcpy(to + i * bytes, from + order[i] * bytes, bytes);
  };
  int64_t i = range.begin;
  for (; i + kPiece <= std::min(range.end, order.size - kLead); i += kPiece) {
    prefetch_list(order.list + i);
    prefetch_list(to + i * bytes);
    unrolled<kPiece>([&](int k) JSEGMENT_LAMBDA {
      const int64_t later = order.list[i + k + kLead];
      prefetch(from, later * bytes, 1);
      copy(i + k);
    });
  }
  for (; i < range.end; ++i) copy(i);
}

// Moves the results whose edge is owned.
template <class Bytes>
void move_owned(const int32_t* order, int64_t size, Range owned, const char* from, Bytes bytes,
                char* to) {
  for (int64_t first = 0; first < size; first += kBlock) {
    const int length = std::min<int64_t>(kBlock, size - first);
    int32_t edges[kBlock + kSlack], places[kBlock + kSlack];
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
    std::fill_n(edges + kept, kSlack, 0);
    for (int i = 0; i < kept; ++i) {
      prefetch(to, int64_t{edges[i + 2 * kRowsAhead]} * bytes, 1);
      std::memcpy(to + int64_t{edges[i]} * bytes, from + (first + places[i]) * bytes, bytes);
    }
  }
}

const Array& known_sort(const Job& job) { return job[job.by_ids() ? kIdsOrder : kIndicesOrder]; }

}  // namespace

bool follows_known_sort(const Job& job) {
  const bool cached = job.edges * (carries_weight(job) ? 2 : 1) <= kFollowedEdges;
  return known_sort(job) && known_sort(job).type == Type::kS32 && cached;
}

SortedCopy::SortedCopy(const Job& job, int64_t result_bytes, Pool& pool) : job_(job) {
  follows_known_sort(job) ? follow_sort(job, result_bytes, pool) : sort(job, result_bytes, pool);
  // Rows that were read in turn are now gathered.
  if (!job[kIndices]) {
    job_.arrays[kIndices] = list_at(order_);
    job_.table_rows = job.edges;
  }
}

void SortedCopy::follow_sort(const Job& job, int64_t result_bytes, Pool& pool) {
  const int64_t ends = job[kIds].row_bytes() + job[kIndices].row_bytes();
  const int64_t bytes = padded_edges(job) * (ends + weight_bytes(job) + result_bytes);
  room_ = lists_.emplace(bytes).get();
  prefer_huge_pages(room_, bytes);
  order_ = known_sort(job).as<int32_t>();
  for (const Role role : {kIds, kIndices, kWeights, kProbeWeights}) copy(job, role, pool);
}

void SortedCopy::sort(const Job& job, int64_t result_bytes, Pool& pool) {
  const bool carries = carries_weight(job) && !result_bytes;
  const int64_t later_bytes = (carries ? 0 : weight_bytes(job)) + result_bytes;
  const Cargo cargo = carries                        ? Cargo::kWeight
                      : later_bytes && job[kIndices] ? Cargo::kEdge
                                                     : Cargo::kNone;
  const CountingSort& sorted =
      own_sort_.emplace(job, cargo, padded_edges(job) * (sizeof(int32_t) + later_bytes), pool);
  job_.edges = sorted.size();
  order_ = cargo == Cargo::kEdge ? sorted.cargoes() : sorted.others();
  auto* const groups = reinterpret_cast<int32_t*>(sorted.spare());
  sorted.list_groups(groups, pool);
  room_ = reinterpret_cast<char*>(groups + padded_edges(job));
  job_.arrays[job.by_ids() ? kIds : kIndices] = list_at(groups);
  job_.arrays[job.by_ids() ? kIndices : kIds] = list_at(sorted.others());
  if (carries) {
    job_.arrays[kWeights].data = list_at(sorted.cargoes()).data;
  } else {
    for (const Role role : {kWeights, kProbeWeights}) copy(job, role, pool);
  }
}

void SortedCopy::copy(const Job& job, Role role, Pool& pool) {
  const Array& from = job[role];
  if (!from) return;
  char* const to = job_.arrays[role].data = room_;
  room_ += padded_edges(job) * from.row_bytes();
  const Order order{order_, job_.edges, job.edges};
  pool.for_ranges(order.size, kTaskElements / kEdgeCost, [&](int64_t begin, int64_t end) {
    with_bytes(from.row_bytes(),
               [&](auto bytes) { copy_entries(order, {begin, end}, from.data, bytes, to); });
  });
}

// Each thread reads the whole sort and writes a range of its own, so no two share a cache line.
void SortedCopy::put_back(const Job& job, Pool& pool) const {
  Job results = job;
  results.width = job[kOut].stride;
  const Output<float> output(results);
  pool.for_ranges(job.edges, job.edges / pool.threads() + 1, [&](int64_t begin, int64_t end) {
    output.fill({begin, end});
    with_bytes(job[kOut].row_bytes(), [&](auto bytes) {
      move_owned(order_, job_.edges, {begin, end}, room_, bytes, job[kOut].data);
    });
  });
}

}  // namespace jsegment
