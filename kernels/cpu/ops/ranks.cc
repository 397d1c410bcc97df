// Order statistics: a counting sort by segment, then a selection within each, with no full sort.
#include "cpu/edges/counting_sort.h"
#include "cpu/edges/rows.h"
#include "cpu/ops/ops.h"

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

// Lists the items of one segment, a column after another.
template <class A>
void list_items(const Array& probe, int64_t width, const int32_t* edges, int64_t count,
                std::vector<Item<A>>& items) {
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
}

template <class A>
int32_t edge_at_rank(Item<A>* items, int64_t count, int64_t rank) {
  if (rank < 0 || rank >= count) return 0;
  std::nth_element(items, items + rank, items + count);
  return items[rank].edge;
}

template <class A>
void write_top(const Job& job, Item<A>* items, int64_t count, int32_t* out) {
  const int64_t depth = std::min(job.depth, count);
  if (job.reverse) {
    std::partial_sort(items, items + depth, items + count, [](const Item<A>& a, const Item<A>& b) {
      return Item<A>{b.value, a.edge} < Item<A>{a.value, b.edge};
    });
  } else {
    std::partial_sort(items, items + depth, items + count);
  }
  for (int64_t i = 0; i < job.depth; ++i)
    out[i * job[kOut].stride] = i < depth ? items[i].edge : -1;
}

}  // namespace

template <class A>
void select_ranks(const Job& job, Pool& pool) {
  const CountingSort sort(job, Cargo::kNone, 0, pool);
  constexpr int64_t kColumns = 16;
  const int64_t step =
      kTaskElements / kSelectionCost * job.num_segments / (job.edges * job.width) + 1;
  pool.for_ranges(job.num_segments, step, [&](int64_t begin, int64_t end) {
    std::vector<Item<A>> items;
    for (int64_t segment = begin; segment < end; ++segment) {
      for (int64_t column = 0; column < job.width; column += kColumns) {
        Array probe = job[kProbe];
        probe.data += column * bytes_of(probe.type);
        const int64_t width = std::min(kColumns, job.width - column);
        const int64_t count = sort.start(segment + 1) - sort.start(segment);
        list_items(probe, width, sort.others() + sort.start(segment), count, items);
        for (int64_t c = 0; c < width; ++c) {
          const auto at = [&](Role role, int64_t row) {
            return job[role].as<int32_t>() + row * job[role].stride + column + c;
          };
          Item<A>* own = items.data() + c * count;
          if (job.op == Op::kTop) {
            write_top(job, own, count, at(kOut, segment * job.depth));
          } else {
            *at(kOut, segment) = edge_at_rank(own, count, *at(kCenter, segment));
          }
        }
      }
    }
  });
}

template void select_ranks<float>(const Job&, Pool&);
template void select_ranks<double>(const Job&, Pool&);
template void select_ranks<int32_t>(const Job&, Pool&);

}  // namespace jsegment
