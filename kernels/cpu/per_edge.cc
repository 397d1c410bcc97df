// Writes each edge's term to its own row.
#include "cpu/per_edge.h"

#include "cpu/kernels.h"
#include "cpu/terms.h"

namespace jsegment {
namespace {

// Writes each row of a gather once and in order, where a buffer would copy it twice.
template <class A>
void copy_rows(const Job& job, Range edges, const Block block, A fill) {
  const int64_t width = job.width;
  const A* const table = job[kSegments].as<A>();
  A* const out = job[kOut].as<A>();
  const int lead = rows_ahead<A>(width);
  int64_t written = edges.begin;
  for (int i = 0; i < block.size; ++i) {
    const int64_t edge = block.edge[i], segment = block.segment.list[i];
    set(out + written * width, fill, (edge - written) * width);
    written = edge + 1;
    const A* row = table + segment * width;
    const int64_t next = (block.segment.list[i + lead] - segment) * width * sizeof(A);
    for_columns<A>(width, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
      prefetch(row + c, next, 1);
      prefetch(out + edge * width + c, kStreamAhead, 1);
      store<A, lanes>(out + edge * width + c, load<A, lanes>(row + c));
    });
  }
  set(out + written * width, fill, (edges.end - written) * width);
}

}  // namespace

template <class A>
void map_rows(const Job& job, Pool& pool) {
  const Output<A> output(job);
  const auto dense = [&](Role role) { return in_place<A>(job[role], Index::from(0), job.width); };
  const bool copies = job.width >= kNarrow && !job[kTable] && !job[kWeights] && !job.has_factor() &&
                      dense(kSegments) && dense(kOut);
  for_blocks(job, pool, [&](Range edges, const Block& block) {
    if (copies) return copy_rows(job, edges, block, output.fill_value());
    output.per_edge(edges, block,
                    [&](const Block& part, A* to) { return compute_terms(job, part, to); });
  });
}

template void map_rows<float>(const Job&, Pool&);
template void map_rows<double>(const Job&, Pool&);
template void map_rows<int32_t>(const Job&, Pool&);

}  // namespace jsegment
