// Order statistics: a counting sort by segment, then a selection within each, with no full sort.
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/rows.h"

namespace jsegment {
namespace {

template <class A>
struct Item {
  A value;
  int32_t edge;

  bool operator<(const Item& other) const {
    if (value < other.value) return true;
    if (value > other.value) return false;
    const bool nan = value != value, other_nan = other.value != other.value;
    return nan == other_nan ? edge < other.edge : other_nan;
  }
};

template <class Body>
void for_edges(const Job& job, const Body& body) {
  EdgeReader reader(job);
  for (int64_t position = 0; position < job.edges; position += kBlock) {
    const Block block = reader.read(position, job.edges);
    for (int i = 0; i < block.size; ++i) body(block.edge[i], block.segment[i]);
  }
}

// Sets chosen[c] for some columns of one segment, whose edges are listed.
template <class A>
void select(const Array& probe, int64_t width, const int32_t* edges, int64_t count,
            const int32_t* ranks, std::vector<Item<A>>& items, int32_t* chosen) {
  items.resize(count * width);
  for (int64_t done = 0, step = rows_in_buffer(width); done < count; done += step) {
    Buffer<A> buffer;
    const int size = std::min(step, count - done);
    const A* rows = fetch(probe, Index::of(edges + done), size, width, buffer.data);
    for (int i = 0; i < size; ++i) {
      for (int c = 0; c < width; ++c)
        items[c * count + done + i] = {rows[i * width + c], edges[done + i]};
    }
  }
  for (int c = 0; c < width; ++c) {
    chosen[c] = 0;
    if (ranks[c] < 0 || ranks[c] >= count) continue;
    const auto column = items.begin() + c * count;
    std::nth_element(column, column + ranks[c], column + count);
    chosen[c] = column[ranks[c]].edge;
  }
}

}  // namespace

template <class A>
void select_ranks(const Job& job, Pool& pool) {
  // Placing the edges moves each segment's pointer from its own start to the next one's.
  std::vector<int32_t> start(job.num_segments + 2), order(job.edges + kAhead);
  for_edges(job, [&](int64_t, int64_t segment) { ++start[segment + 2]; });
  std::partial_sum(start.begin(), start.end(), start.begin());
  for_edges(job, [&](int64_t edge, int64_t segment) { order[start[segment + 1]++] = edge; });

  constexpr int64_t kColumns = 16;
  const int64_t step =
      kTaskElements / kSelectionCost * job.num_segments / (job.edges * job.width) + 1;
  pool.for_ranges(job.num_segments, step, [&](int64_t begin, int64_t end) {
    std::vector<Item<A>> items;
    for (int64_t segment = begin; segment < end; ++segment) {
      for (int64_t column = 0; column < job.width; column += kColumns) {
        Array probe = job[kProbe];
        probe.data += column * bytes_of(probe.type);
        const auto at = [&](Role role) {
          return job[role].as<int32_t>() + segment * job[role].stride + column;
        };
        select(probe, std::min(kColumns, job.width - column), &order[start[segment]],
               start[segment + 1] - start[segment], at(kCenter), items, at(kOut));
      }
    }
  });
}

template void select_ranks<float>(const Job&, Pool&);
template void select_ranks<double>(const Job&, Pool&);
template void select_ranks<int32_t>(const Job&, Pool&);

}  // namespace jsegment
