// Chooses how a job runs. The choice depends on shapes and dtypes alone. What only the ids can tell
// is the condition of a step.
#pragma once

#include <string>

#include "call.h"

namespace jsegment {

// jsegment/_backends/cpu.py has them in the same order.
enum class Route {
  kSweep,         // Reduces each run of sorted ids in registers.
  kSortAndSweep,  // Sorts the edges first, or follows the sort of a Segments.
  kScatter,       // Adds each row to a total in memory.
  kScatterInDouble,
  kPairedSweep,  // Gives both gradients of a weighted gather in one sweep.
  kSortAndPairedSweep,
  kMap,  // Writes a row for each edge.
  kDot,
  kScan,
  kMoments,
  kStreamTop,  // Passes each edge by its segment's best few.
  kSortAndSelect,
  // No route by itself. Sweeps and dot products then gather a few columns at a time from a copy.
  kPacked,
};

using Routes = int64_t;  // A bit for each.
constexpr Routes bit(Route route) { return Routes{1} << static_cast<int>(route); }

enum class Condition {
  kAlways,
  kSorted,         // The groups never decrease. The step finds out as it goes, and may give up.
  kOtherEndJumps,  // The rows that a scatter would read are not in order either.
};

struct Step {
  Route route;
  Condition condition;
};

// The first step whose condition holds is the one that runs.
struct Plan {
  Step steps[3];
  int size = 0;
  enum class Packing { kNever, kIfEdgesSpread, kAlways } packing = Packing::kNever;

  void add(Route route, Condition condition = Condition::kAlways) {
    steps[size++] = {route, condition};
  }
  const Step* begin() const { return steps; }
  const Step* end() const { return steps + size; }
};

// For a job of at most one panel. A route in `forced` is taken, whatever it costs, if it can be.
Plan plan(const Job& job, Routes forced);

// For the two gradients of a weighted gather. If no step runs, each follows a plan of its own.
Plan plan_pair(const Job& sums, const Job& dots, Routes forced);

// The type that a job computes in: float32, float64 or int32.
Type accumulator_of(const Job& job);

std::string describe(const Plan& plan);

}  // namespace jsegment
