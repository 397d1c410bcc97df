#include "cpu/sorted_copy.h"

#include <algorithm>
#include <cstring>

#include "cpu/edges.h"
#include "cpu/lists.h"
#include "cpu/prefetch.h"

namespace jsegment {
namespace {

constexpr Role kLists[] = {kIds, kIndices, kWeights, kProbeWeights};

// Null unless the job has one.
const int32_t* known_sort(const Job& job) {
  const Array& sort = job[job.by_ids() ? kIdsOrder : kIndicesOrder];
  return sort && sort.type == Type::kS32 ? sort.as<int32_t>() : nullptr;
}

int64_t bytes_for_edge(const Job& job) {
  int64_t bytes = 0;
  for (const Role role : kLists) bytes += job[role] ? job[role].row_bytes() : 0;
  return bytes;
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
  const auto copy = [=](int64_t i) JSEGMENT_LAMBDA {
    std::memcpy(to + i * bytes, from + order[i] * bytes, bytes);
  };
  int64_t i = range.begin;
  for (; i + kPiece <= std::min(range.end, order.size - kEntriesAhead); i += kPiece) {
    prefetch_list(order.list + i);
    prefetch_list(to + i * bytes);
    unrolled<kPiece>([&](int k) JSEGMENT_LAMBDA {
      const int64_t later = order.list[i + k + kEntriesAhead];
      prefetch_row(Cache::kSecond, from, later * bytes, Int<1>{});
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

// The width from which a copy pays. A scatter waits for its totals, and also for the rows that it
// gathers unless the edges are in the order of those.
int64_t narrowest(const Job& job) {
  const int64_t totals = job.groups() * job.width;
  const bool waits_twice = job[kIndices] && !starts_near(job, job.by_ids() ? kIndices : kIds);
  if (!known_sort(job)) {
    if (!waits_twice || totals <= kNearTotals) return kWidthToSort;
    return kWidthToSort / (totals > kFarTotals ? 4 : 2);
  }
  const int64_t width = job[kIndices] && !waits_twice ? 2 * kWidthToCopy : kWidthToCopy;
  return totals > kFarTotals ? width / 2 : job.edges > kCachedEdges ? 2 * width : width;
}

}  // namespace

bool SortedCopy::pays(const Job& job) {
  const bool numbers_edges = job.factor == Factor::kFirst || job.factor == Factor::kPosition;
  const int64_t totals = job.groups() * job.width;
  return !numbers_edges && (job[kIndices] || totals > kStreamedTotals) &&
         job.edges >= kRunToCopy * job.groups() + kBlock &&
         bytes_for_edge(job) <= most_copied_bytes(job.width) && job.width >= narrowest(job);
}

SortedCopy::SortedCopy(const Job& job, Pool& pool)
    : job_(job), lists_(padded_edges(job) * bytes_for_edge(job)) {
  prefer_huge_pages(lists_.get(), job.edges * bytes_for_edge(job));
  Order order{known_sort(job), job.edges, job.edges};
  if (!order.list) {
    order.list = own_sort_.emplace(job, pool).order();
    job_.edges = order.size = own_sort_->start(job.groups());
  }
  order_ = order.list;
  char* to = lists_.get();
  for (const Role role : kLists) {
    const Array& from = job[role];
    if (!from) continue;
    // Ids with no indices may have become padding since they were sorted.
    const bool in_order =
        job[kIndices] && role == (job.by_ids() ? kIds : kIndices) && bytes_of(from.type) == 4;
    pool.for_ranges(order.size, kTaskElements / kEntryCost, [&](int64_t begin, int64_t end) {
      if (in_order)
        return copy_groups(order, {begin, end}, from.as<int32_t>(), reinterpret_cast<int32_t*>(to));
      with_bytes(from.row_bytes(),
                 [&](auto bytes) { copy_entries(order, {begin, end}, from.data, bytes, to); });
    });
    job_.arrays[role].data = to;
    to += padded_edges(job) * from.row_bytes();
  }
  // Rows that were read in turn are now gathered.
  if (!job[kIndices]) {
    job_.arrays[kIndices] = {reinterpret_cast<char*>(const_cast<int32_t*>(order.list)), 1,
                             Type::kS32, true};
    job_.table_rows = job.edges;
  }
}

}  // namespace jsegment
