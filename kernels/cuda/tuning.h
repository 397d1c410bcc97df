// Every threshold of the CUDA kernels. They come from reasoning about registers and bandwidth, and
// not from measurement.
#pragma once

#include "call.h"

namespace jsegment::cuda {

// Warps in a block. They share nothing, so small blocks only make the grid's tail shorter.
constexpr int kBlockWarps = 4;

// The widest access that one instruction makes.
constexpr int kAccessBytes = 16;

// Registers for a thread's operands. More would lower the number of resident warps.
constexpr int kOperandRegisters = 32;

// Partials are few, so teams this narrow take many in a step, and few passes are needed.
constexpr int kMergeLanes = 4;

// Form::kSmall reads all the edges once for each group, within these limits.
constexpr int64_t kSmallSteps = 8, kSmallTotalSteps = 1 << 14;

// Blocks for each multiprocessor. A kernel that often has nothing to do gets only as many as run
// at once.
constexpr int64_t kManyBlocks = 1024, kResidentBlocks = 16;

// Chunks grow until there are this many warps, which is about twice what the largest GPUs hold.
// They do not depend on the GPU, so neither does the order of a sum.
constexpr int64_t kTargetWarps = 8192, kFewestSteps = 4, kMostSteps = 64;

}  // namespace jsegment::cuda
