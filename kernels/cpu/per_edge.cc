// The kernels whose result has a row for each edge, and whose edges are independent.
#include "cpu/combine.h"
#include "cpu/kernels.h"
#include "cpu/panel.h"
#include "cpu/terms.h"

namespace jsegment {
namespace {

// Calls body(range of edges, their Block), in parallel.
template <class Body>
void for_blocks(const Job& job, Pool& pool, const Body& body) {
  const int64_t step = std::max({kFewestTaskEdges, kTaskElements / job.width,
                                 job.edges / (kTasksPerThread * pool.threads())});
  pool.for_ranges(job.edges, step, [&](int64_t begin, int64_t end) {
    EdgeReader reader(job);
    for (int64_t at = begin; at < end; at += kBlock) {
      body(Range{at, std::min(end, at + kBlock)}, reader.read(at, end));
    }
  });
}

// Adds to sums[i] the sum of the i-th stretch of `span` values.
template <class A>
void add_stretches(const A* values, int64_t span, int count, A* sums) {
  constexpr int N = kLanes<A>;
  if (span < N) {
    return with_width(span, [&](auto size) {
      for (int i = 0; i < count; ++i) {
        A sum = 0;
        for (int64_t c = 0; c < size; ++c) sum += values[i * size + c];
        sums[i] += sum;
      }
    });
  }
  const auto lane = load<A, N>(Index::from(0).list);
  for (int i = 0; i < count; ++i, values += span) {
    // The last vector overlaps the one before it, and leaves out the lanes that they share.
    const int64_t whole = (span - 1) / N * N;
    auto sum = lane >= static_cast<A>(whole + N - span) ? load<A, N>(values + span - N) : 0;
    for (int64_t c = 0; c < whole; c += N) sum += load<A, N>(values + c);
    sums[i] += fold_lanes<Sum, A, N>(sum);
  }
}

}  // namespace

template <class A>
void map_rows(const Job& job, Pool& pool) {
  const Output<A> output(job);
  for_blocks(job, pool, [&](Range edges, const Block& block) {
    output.per_edge(edges, block,
                    [&](const Block& part, A* to) { return compute_terms(job, part, to); });
  });
}

template <class A>
void dot_rows(const Job& job, Pool& pool) {
  const int64_t span = job.head_width, heads = job.width / span;
  Job result = job;
  result.width = heads;
  result.arrays[kOut].data += job.column / span * bytes_of(job[kOut].type);
  const Output<A> output(result);
  for_blocks(job, pool, [&](Range edges, const Block& block) {
    output.per_edge(edges, block, [&](const Block& part, A* to) {
      std::fill_n(to, part.size * heads, 0);
      // Only a single head can be wider than a panel.
      for (int64_t column = 0; column < job.width; column += kPanel) {
        const Job columns = panel(job, column, kPanel);
        A* sums = to;
        part.split(rows_in_buffer(columns.width), [&](const Block& rows) {
          Buffer<A> buffer;
          add_stretches(compute_terms(columns, rows, buffer.data), columns.width / heads,
                        rows.size * heads, sums);
          sums += rows.size * heads;
        });
      }
      return to;
    });
  });
}

template void map_rows<float>(const Job&, Pool&);
template void map_rows<double>(const Job&, Pool&);
template void map_rows<int32_t>(const Job&, Pool&);
template void dot_rows<float>(const Job&, Pool&);
template void dot_rows<double>(const Job&, Pool&);
template void dot_rows<int32_t>(const Job&, Pool&);

}  // namespace jsegment
