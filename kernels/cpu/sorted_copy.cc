#include "cpu/sorted_copy.h"

#include <algorithm>
#include <cstring>

#include "cpu/edges.h"
#include "cpu/lists.h"
#include "cpu/prefetch.h"
#include "cpu/probes.h"

namespace jsegment {
namespace {

int64_t weight_bytes(const Job& job) {
  return job[kWeights].row_bytes() + job[kProbeWeights].row_bytes();
}

// One weight is cheaper to carry through a sort than to find afterwards.
bool carries_weight(const Job& job) {
  return job[kWeights].row_bytes() == 4 && !job[kProbeWeights];
}

// The job's own sort, or null if it has none or its lists are too long to read in that order.
const int32_t* known_sort(const Job& job) {
  const Array& sort = job[job.by_ids() ? kIdsOrder : kIndicesOrder];
  const bool cached = job.edges * (1 + carries_weight(job)) <= kCachedEdges;
  return sort && sort.type == Type::kS32 && cached ? sort.as<int32_t>() : nullptr;
}

// The room for each list, which makes the next start on a cache line.
int64_t padded_edges(const Job& job) { return (job.edges + 63) / 64 * 64; }

// A sort, whose entries may be anything.
struct Order {
  const int32_t* list;
  int64_t size, edges;

  int64_t operator[](int64_t i) const { return std::min<uint32_t>(list[i], edges - 1); }
};

template <Cache kCache, class Bytes>
void copy_entries(const Order order, Range range, const char* from, Bytes bytes, char* to) {
  constexpr int64_t kLead = kCache == Cache::kFirst ? 2 * kEntriesAhead : kEntriesAhead;
  const auto copy = [=](int64_t i) JSEGMENT_LAMBDA {
    std::memcpy(to + i * bytes, from + order[i] * bytes, bytes);
  };
  int64_t i = range.begin;
  for (; i + kPiece <= std::min(range.end, order.size - kLead); i += kPiece) {
    prefetch_list(order.list + i);
    prefetch_list(to + i * bytes);
    unrolled<kPiece>([&](int k) JSEGMENT_LAMBDA {
      const int64_t later = order.list[i + k + kLead];
      prefetch_row(kCache, from, later * bytes, Int<1>{});
      copy(i + k);
    });
  }
  for (; i < range.end; ++i) copy(i);
}

// The sort is stable, so it increases within a group, and most groups end where it falls. If the
// ends of a stretch between falls agree, no other entry of it need be read.
void copy_groups(const Order order, Range range, const int32_t* from, int32_t* to) {
  for (int64_t start = range.begin; start < range.end; start += kBlock) {
    const int64_t stop = std::min(range.end, start + kBlock);
    int32_t lasts[kBlock];
    int count = 0;
    for (int64_t i = start; i + kIdLanes < stop; i += kIdLanes) {
      prefetch_list(order.list + i);
      prefetch_list(to + i);
      unsigned falls = below(ints(order.list + i + 1), ints(order.list + i));
      for (; falls; falls &= falls - 1) {
        const int64_t last = lasts[count++] = i + __builtin_ctz(falls);
        for (const int64_t at : {last, last + 1})
          prefetch_row(Cache::kSecond, from, order[at] * sizeof *from, Int<1>{});
      }
    }
    lasts[count++] = stop - 1;
    for (int64_t i = 0, first = start; i < count; first = lasts[i++] + 1) {
      const int32_t group = from[order[first]];
      if (group == from[order[lasts[i]]]) {
        set(to + first, group, lasts[i] + 1 - first);
      } else {
        for (int64_t at = first; at <= lasts[i]; ++at) to[at] = from[order[at]];
      }
    }
  }
}

// The width from which a copy pays, with one weight at most.
int64_t narrowest(const Job& job) {
  constexpr int64_t kNever = INT32_MAX;
  const int64_t totals = job.groups() * job.width;
  const bool near = job[kIndices] && starts_near(job, job.by_ids() ? kIndices : kIds);
  const SortThreshold& rule = !job[kIndices] ? kSortStreamed : near ? kSortNear : kSortGathered;
  const bool far = totals > rule.far_totals;
  if (job.edges < kRunToCopy * job.groups() + kBlock) return far ? 2 * rule.far_width : kNever;
  if (totals <= rule.fewest_totals && !(job[kIndices] && known_sort(job))) return kNever;
  const bool many = job.edges > kCachedEdges;
  if (many && !job[kIndices]) return kWidthToSort;
  if (far) return rule.far_width;
  const bool sooner = known_sort(job) || totals > rule.cached_totals;
  if (sooner && !many && !weight_bytes(job)) return rule.plain_width;
  if (sooner && !many && carries_weight(job)) return rule.weighted_width;
  return std::min(kWidthToSort, (sooner ? rule.width : rule.cached_width) * (many ? 2 : 1));
}

}  // namespace

bool SortedCopy::pays(const Job& job) {
  const bool numbers_edges = job.factor == Factor::kFirst || job.factor == Factor::kPosition;
  if (numbers_edges || job.width < kNarrow || !has_runs_to_copy(job)) return false;
  // A scatter would take another pass for the factor.
  if (job[kIndices] && probing(job) != Probing::kNone) return true;
  const int64_t weights = weight_bytes(job) > 4 ? weight_bytes(job) : 0;
  return job.width * kCopiedBytes >= narrowest(job) * (kCopiedBytes + weights);
}

SortedCopy::SortedCopy(const Job& job, int64_t result_bytes, Pool& pool) : job_(job) {
  known_sort(job) ? follow_sort(job, result_bytes, pool) : sort(job, result_bytes, pool);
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
  order_ = known_sort(job);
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
  // Ids with no indices may have become padding since they were sorted.
  const bool in_order =
      job[kIndices] && role == (job.by_ids() ? kIds : kIndices) && bytes_of(from.type) == 4;
  pool.for_ranges(order.size, kTaskElements / kEntryCost, [&](int64_t begin, int64_t end) {
    if (in_order)
      return copy_groups(order, {begin, end}, from.as<int32_t>(), reinterpret_cast<int32_t*>(to));
    with_bytes(from.row_bytes(), [&](auto bytes) {
      if (waits_for_many_lines())
        return copy_entries<Cache::kFirst>(order, {begin, end}, from.data, bytes, to);
      copy_entries<Cache::kSecond>(order, {begin, end}, from.data, bytes, to);
    });
  });
}

}  // namespace jsegment
