// Chooses the kernels and their shapes for a call.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "cuda/arguments.h"

namespace jsegment::cuda {

// The narrowest team that covers `span` columns, or else the widest that is allowed.
inline Shape shape_for(int64_t span, int rows, int columns, int most_lanes = kWarp) {
  int lanes = 1;
  while (lanes < most_lanes && lanes * columns < span) lanes *= 2;
  return {rows, columns, lanes, lanes * columns < span};
}

// As many edges as keep a thread's operands within about 32 registers.
inline int rows_for(const Config& config, int columns) {
  int operands = 0;
  for (const Role role : {kTable, kSegments, kProbe, kCenter, kOffset})
    operands += config.has(role);
  if (config.weight_per_column) operands += config.has(kWeights) + config.has(kProbeWeights);
  const int words = std::max(bytes_of(config.total_type()), bytes_of(config.probe_type())) / 4;
  // Half precision takes more, or the scans between teams would cost more than its loads.
  if (config.form == Form::kReduce && operands <= 1 && words == 1) return kMost;
  return std::clamp(kOperandRegisters / (columns * words) / (operands <= 1 ? 1 : 2), 2, kMost);
}

// As many columns as make a 16-byte access of the largest array, and lie within one head.
inline int columns_for(const Config& config, const Job& job) {
  const Role largest = !job.reduces() && config.form != Form::kDot ? kOut
                       : config.has(kTable)                        ? kTable
                       : config.has(kProbe)                        ? kProbe
                       : config.has(kSegments)                     ? kSegments
                                                                   : kOut;
  const int64_t span = config.weight_per_column ? job.width : job.head_width;
  int columns = kAccessBytes / bytes_of(config.types[largest]);
  while (span % columns) columns /= 2;
  return columns;
}

inline void configure_reduction(Config& config, const Call& call, int capability) {
  const Job& job = call.first;
  const int64_t steps = divide_up(job.edges, config.main.step());
  const int64_t rows = call.examples * job.groups();
  if (steps <= kSmallSteps &&
      rows * divide_up(job.width, config.main.tile()) * steps <= kSmallTotalSteps) {
    config.form = Form::kSmall;
    return;
  }
  const bool float_sum = config.op == Op::kSum && config.total_type() == Type::kF32;
  // The reference totals scalars in doubles. On wider rows they would double the atomics' traffic.
  const bool wide = float_sum && config.scalar;
  config.atomic_type = wide ? Type::kF64 : config.total_type();

  config.merge = shape_for(job.width, kMost, 1, kMergeLanes);
  // Lanes must hit neighbouring addresses in one atomic. Only sm_90 has atomics on vectors.
  const int columns = float_sum && capability >= 90 && config.main.columns >= 4 ? 4 : 1;
  config.scatter = shape_for(job.width, rows_for(config, columns), columns);
}

inline Config configure(const Call& call, int capability) {
  const Job& job = call.first;
  // jsegment/_backends/cuda.py refuses these first.
  if (job.op > Op::kMin || call.batch_rank > kMostBatchAxes || job.width > INT32_MAX ||
      job[kTable].type == Type::kU8 || job[kMask]) {
    throw std::invalid_argument("jsegment has no CUDA kernel for this call");
  }
  Config config{};
  const bool dot = job.slot == Slot::kWeights && job.head_width > 1;
  config.form = job.reduces() ? Form::kReduce : dot ? Form::kDot : Form::kMap;
  config.op = job.op;
  config.scale = job.scale;
  config.factor = job.factor;
  for (int role = 0; role < kRoles; ++role) {
    config.roles |= job.arrays[role].present << role;
    config.types[role] = job.arrays[role].type;
  }
  config.by_ids = job.by_ids();
  config.scalar = job.width == 1;
  config.weight_per_column = job.head_width == 1;
  config.runs_aligned = call.examples == 1 || job.edges % kMost == 0;
  config.batch_rank = call.examples == 1 ? 0 : call.batch_rank;

  const int columns = columns_for(config, job);
  // A thread that maps scalars writes one vector, so that a warp's stores have no gaps.
  const int rows = config.form == Form::kMap && config.scalar
                       ? kAccessBytes / bytes_of(job[kOut].type)
                       : rows_for(config, columns);
  config.main = shape_for(dot ? job.head_width : job.width, rows, columns);
  if (job.reduces()) configure_reduction(config, call, capability);
  return config;
}

}  // namespace jsegment::cuda
