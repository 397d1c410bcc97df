// The dot products of float32 edges that come in long runs at either end.
#pragma once

#include "cpu/edges.h"

namespace jsegment {

// Takes a tile that dot.cc would unroll. Returns false, having done nothing, if its rows or its
// runs do not suit.
bool dot_runs(const Job& job, const Block& block, float* to);

}  // namespace jsegment
