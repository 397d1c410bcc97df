// Gives both gradients of a weighted gather, from edges that are sorted by their table row. Each
// needs the same row of the cotangent at each edge, and to wait for that is most of their time.
#pragma once

#include "call.h"
#include "cpu/pool.h"

namespace jsegment {

// `sums` has the table's slot, and `dots` the weights'. They have the same edges and segments, and
// float32 rows that can be held. Returns false, with the outputs in any state, if the edges are not
// sorted.
bool sweep_pair(const Job& sums, const Job& dots, Pool& pool);

}  // namespace jsegment
