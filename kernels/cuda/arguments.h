// What the host hands to the device: a Config when it compiles, and Arguments when it launches.
#pragma once

#include "call.h"
#include "cuda/tuning.h"

namespace jsegment::cuda {

constexpr int kWarp = 32;
constexpr int kMost = 8;  // The limit on a Shape's rows and columns.
constexpr int kMostBatchAxes = 8;

// Which kernels a call needs.
enum class Form : int32_t { kMap, kDot, kSmall, kReduce };

// How a warp takes one *step* over the edges. It splits into *teams* of `lanes` threads. Each team
// takes `rows` consecutive edges, and each of its threads `columns` consecutive columns of those.
// The columns that a team covers are a *tile*.
struct Shape {
  int32_t rows, columns, lanes;
  int32_t tiled;  // Whether a row has more than one tile.

  constexpr int teams() const { return kWarp / lanes; }
  constexpr int step() const { return teams() * rows; }
  constexpr int tile() const { return lanes * columns; }
};

// Everything that the kernels are specialised on. It has no padding, so its bytes are its key.
struct Config {
  Form form;
  Op op;
  Scale scale;
  Factor factor;
  int32_t roles;  // As in Spec.
  Type types[kRoles];
  Type atomic_type;  // Of the totals that unsorted edges are combined into.
  int32_t by_ids;
  int32_t scalar;             // The width is 1.
  int32_t weight_per_column;  // A head is one column.
  int32_t runs_aligned;       // Every example's edges start on a vector's boundary.
  int32_t batch_rank;
  Shape main, merge, scatter;

  constexpr bool has(Role role) const { return roles >> role & 1; }
  constexpr bool extreme() const { return op == Op::kMax || op == Op::kMin; }
  constexpr bool scaled() const { return scale != Scale::kNone; }
  constexpr bool probes() const { return factor != Factor::kNone && factor != Factor::kFirst; }
  constexpr Type accumulator(Role role) const {
    return types[role] == Type::kF64 || types[role] == Type::kS32 ? types[role] : Type::kF32;
  }
  constexpr Type total_type() const { return accumulator(kOut); }
  constexpr Type probe_type() const { return accumulator(probes() ? kCenter : kOut); }
  constexpr Type wide_type() const { return total_type() == Type::kS32 ? Type::kS32 : Type::kF64; }

  // Unsorted float extremes are kept as integers, the lowest of which marks an empty group.
  constexpr bool keyed() const { return extreme() && total_type() != Type::kS32; }
  constexpr bool scatter_counts() const { return scaled() || (has(kFill) && !keyed()); }
};

// The first and the last run of each chunk of edges, which may go on in the chunks beside it.
struct Partials {
  int32_t* groups;  // -1 where there is no run.
  int32_t* counts;  // Only if the result is scaled.
  char* totals;     // A row of wide_type() for each.
  uint32_t size;    // In one example.
};

struct Arguments {
  char* arrays[kRoles];
  int64_t example_bytes[kRoles];
  int64_t examples;
  int64_t batch_sizes[kMostBatchAxes];  // From the innermost axis outward.
  int32_t batch_roles[kMostBatchAxes];  // Bit r is set unless Role r broadcasts along the axis.
  uint32_t edges, table_rows, num_segments, groups;
  uint32_t width, head_width, heads;
  bool shrinks;
  double tolerance;

  // The rest is for Form::kReduce.
  int32_t* disorder;  // For each example, whether its groups ever decrease.
  uint8_t* written;   // For each group, whether a sorted pass has written its result.
  int32_t* counts;    // For each group, if scatter_counts().
  char* totals;       // A row of atomic_type for each group. It may be the result itself.
  uint32_t chunk;     // The edges, or partials, that one warp reduces.
  Partials from, to;  // The last pass has one chunk, and `to` is empty.
};

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace jsegment::cuda
