// A slot holds one value for each edge of a group.
#pragma once

#include <algorithm>

#include "cpu/vectors/simd.h"

namespace jsegment {

// Enough vectors to repay the reading of a slot's offset, and few enough for L1.
constexpr int kSlotBytes = std::max(2 * kVectorBytes, 64);

}  // namespace jsegment
