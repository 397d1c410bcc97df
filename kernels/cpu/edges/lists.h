// Compares and filters lists of ids a vector at a time.
#pragma once

#include <algorithm>

#include "cpu/edges/reader.h"
#include "cpu/vectors/simd.h"

namespace jsegment {

constexpr int kIdLanes = kLanes<int32_t>;
using Ints = Vector<int32_t, kIdLanes>;
using Unsigned = Vector<uint32_t, kIdLanes>;
static_assert(kIdLanes <= kSlack, "whole vectors are read and written past a list's end");

JSEGMENT_INLINE Ints ints(const int32_t* list) { return load<int32_t, kIdLanes>(list); }

JSEGMENT_INLINE unsigned within(Ints values, Range range) {
  return below((Unsigned)values - static_cast<uint32_t>(range.begin),
               splat<Unsigned>(static_cast<uint32_t>(range.size())));
}

JSEGMENT_INLINE unsigned first_lanes(int count) { return (1u << std::min(count, kIdLanes)) - 1; }

}  // namespace jsegment
