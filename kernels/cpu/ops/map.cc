// Writes each edge's term to its own row.
#include "cpu/edges/per_edge.h"
#include "cpu/edges/terms.h"
#include "cpu/ops/ops.h"

namespace jsegment {

template <class A>
void map_rows(const Job& job, Pool& pool) {
  const Output<A> output(job);
  for_blocks(job, pool, [&](Range edges, const Block& block) {
    output.per_edge(edges, block,
                    [&](const Block& part, A* to) { return compute_terms(job, part, to); });
  });
}

template void map_rows<float>(const Job&, Pool&);
template void map_rows<double>(const Job&, Pool&);
template void map_rows<int32_t>(const Job&, Pool&);

}  // namespace jsegment
