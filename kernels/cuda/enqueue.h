// Lays out a call's scratch memory, and puts its kernels on the stream.
#pragma once

#include <functional>

#include "cuda/device.h"

namespace jsegment::cuda {

constexpr int64_t kAlignment = 16;

inline Arguments arguments_of(const Call& call) {
  const Job& job = call.first;
  Arguments arguments{};
  for (int role = 0; role < kRoles; ++role) {
    if (!job.arrays[role]) continue;
    if (reinterpret_cast<uintptr_t>(job.arrays[role].data) % kAlignment && role != kFill) {
      throw std::invalid_argument("jsegment's CUDA kernels need arrays aligned to 16 bytes");
    }
    arguments.arrays[role] = job.arrays[role].data;
    arguments.example_bytes[role] = call.example_bytes[role];
    for (int axis = 0; axis < call.batch_rank; ++axis) {
      const int64_t size = call.dimensions[role][call.batch_rank - 1 - axis];
      arguments.batch_roles[axis] |= (size > 1) << role;
      if (role == kOut) arguments.batch_sizes[axis] = size;
    }
  }
  arguments.examples = call.examples;
  arguments.edges = job.edges;
  arguments.table_rows = job.table_rows;
  arguments.num_segments = job.num_segments;
  arguments.groups = job.groups();
  arguments.width = job.width;
  arguments.head_width = job.head_width;
  arguments.heads = job.width / job.head_width;
  arguments.shrinks = job.shrinks;
  arguments.tolerance = job.tolerance;
  return arguments;
}

// Cuts the call's scratch memory into arrays.
class Scratch {
 public:
  template <class T>
  void reserve(T*& array, int64_t count) {
    assignments_.push_back(
        [&array, offset = bytes_](char* base) { array = reinterpret_cast<T*>(base + offset); });
    // Whole cache lines, so that rows straddle no more of them than they must.
    bytes_ += divide_up(count * sizeof(T), 128) * 128;
  }

  int64_t bytes() const { return bytes_; }

  void assign(char* base) const {
    for (const auto& assignment : assignments_) assignment(base);
  }

 private:
  int64_t bytes_ = 0;
  std::vector<std::function<void(char*)>> assignments_;
};

// The passes of a Form::kReduce, and where they keep their arrays. None of it depends on the GPU.
struct Plan {
  Plan(const Config& config, const Arguments& arguments) : call(arguments) {
    const int64_t chunk_steps = divide_up(call.examples * steps(config.main), kTargetWarps);
    edge_chunk = config.main.step() * std::clamp(chunk_steps, kFewestSteps, kMostSteps);
    partial_chunk = config.merge.step() * kFewestSteps;
    for (int64_t chunks = divide_up(call.edges, edge_chunk); chunks > 1;
         chunks = divide_up(2 * chunks, partial_chunk)) {
      levels.push_back({nullptr, nullptr, nullptr, static_cast<uint32_t>(2 * chunks)});
    }
    levels.push_back({});

    const int64_t rows = call.examples * call.groups;
    scratch.reserve(call.disorder, call.examples);
    scratch.reserve(call.written, rows);
    flag_bytes = scratch.bytes();
    if (config.scatter_counts()) scratch.reserve(call.counts, rows);
    call.totals = call.arrays[kOut];
    if (config.atomic_type != config.types[kOut]) {
      scratch.reserve(call.totals, rows * call.width * bytes_of(config.atomic_type));
    }
    for (Partials& level : levels) {
      const int64_t size = call.examples * level.size;
      scratch.reserve(level.groups, size);
      if (config.scaled()) scratch.reserve(level.counts, size);
      scratch.reserve(level.totals, size * call.width * bytes_of(config.wide_type()));
    }
  }
  Plan(const Plan&) = delete;  // `scratch` refers to the other members.

  int64_t tiles(Shape shape) const { return divide_up(call.width, shape.tile()); }
  int64_t steps(Shape shape) const { return divide_up(call.edges, shape.step()) * tiles(shape); }

  Arguments call;
  int64_t edge_chunk, partial_chunk, flag_bytes;
  std::vector<Partials> levels;  // What each sorted pass leaves for the next.
  Scratch scratch;
};

inline int64_t scratch_bytes(const Config& config, const Call& call) {
  return config.form == Form::kReduce ? Plan(config, arguments_of(call)).scratch.bytes() : 0;
}

inline void enqueue_reduction(const Device& device, const Config& config, const Kernels& kernels,
                              const Arguments& arguments, char* scratch) {
  enum { kEdges, kPartials, kClear, kScatter, kFinish };
  Plan plan(config, arguments);
  plan.scratch.assign(scratch);
  Arguments& call = plan.call;
  device.zero(call.disorder, plan.flag_bytes);

  for (const Partials& level : plan.levels) {
    const bool first = &level == plan.levels.data();
    call.from = call.to;
    call.to = level;
    call.chunk = first ? plan.edge_chunk : plan.partial_chunk;
    const int64_t chunks = level.size ? level.size / 2 : 1;
    device.launch(kernels[first ? kEdges : kPartials], call,
                  chunks * plan.tiles(first ? config.main : config.merge), kManyBlocks);
  }
  device.launch(kernels[kClear], call, divide_up(int64_t{call.groups} * call.width, kWarp),
                kResidentBlocks);
  device.launch(kernels[kScatter], call, plan.steps(config.scatter), kResidentBlocks);
  device.launch(kernels[kFinish], call, divide_up(call.groups, kWarp) * plan.tiles(config.main),
                kResidentBlocks);
}

inline void enqueue(const Device& device, const Config& config, const Call& call, char* scratch,
                    int64_t bytes) {
  if (const int64_t needed = scratch_bytes(config, call); bytes != needed) {
    throw std::invalid_argument("jsegment's CUDA kernels need " + std::to_string(needed) +
                                " bytes of scratch memory, and were given " +
                                std::to_string(bytes) + ": compile the program again");
  }
  if (bytes && reinterpret_cast<uintptr_t>(scratch) % kAlignment) {
    throw std::invalid_argument("jsegment's CUDA kernels need scratch memory aligned to 16 bytes");
  }
  const Kernels& kernels = device.load(config);
  const Arguments arguments = arguments_of(call);
  if (config.form == Form::kReduce) {
    return enqueue_reduction(device, config, kernels, arguments, scratch);
  }
  const int64_t steps = divide_up(arguments.edges, config.main.step());
  const int64_t tiles = divide_up(arguments.width, config.main.tile());
  const int64_t tasks = config.form == Form::kDot   ? steps * arguments.heads
                        : config.form == Form::kMap ? steps * tiles
                                                    : arguments.groups * tiles;
  device.launch(kernels[0], arguments, tasks, kManyBlocks);
}

}  // namespace jsegment::cuda
