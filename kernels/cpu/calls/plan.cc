#include "cpu/calls/plan.h"

#include <array>

#include "cpu/edges/packed_panels.h"
#include "cpu/edges/panel.h"
#include "cpu/edges/probes.h"
#include "cpu/edges/sorted_copy.h"
#include "cpu/loops/held_row.h"

namespace jsegment {
namespace {

int64_t bytes_of_totals(const Job& job) { return job.groups() * job.width * sizeof(float); }
bool is_counted(const Job& job) { return job[kFill] || job.scale != Scale::kNone; }

// The end of each run is a mispredicted branch, which a few narrow rows do not repay. A scatter has
// none, but shares its work among threads less well.
bool has_short_runs(const Job& job) {
  const int64_t edges = job.edges, groups = job.groups(), width = job.width;
  // Unless its totals are the result, a scatter takes another pass over all the groups.
  const bool direct = job[kOut].type == accumulator_of(job);
  const bool plain = direct && job.scale == Scale::kNone;
  if (width > kNarrow || bytes_of_totals(job) > kL3Bytes || (groups > edges && !plain))
    return false;
  if (edges * width <= kTaskElements) return edges <= kShortRun * groups;
  // With an edge for each group, a sweep need only copy the rows. Scalars have few branches,
  // and gathered rows are waited for in any case.
  const int64_t run = width == 1 ? 1 : width <= kNarrow / 2 ? kFewEdges : kFewEdges / 2;
  return direct && !job[kIndices] && edges != groups && edges < run * groups;
}

// A sort would change the numbers of the edges.
bool can_sort(const Job& job) {
  return job.op != Op::kProd && job.factor != Factor::kFirst && job.factor != Factor::kPosition;
}

// Whether a sort and a sweep cost less than a scatter, whose cost grows as its totals leave the
// caches. `narrowest` is the width from which they do with totals in L3.
bool sorting_pays(const Job& job, int64_t narrowest) {
  if (job.width < kNarrow || job.edges < kFewEdges / 2 * job.groups() + kBlock) return false;
  // A scatter would take another pass for the factor.
  if (job[kIndices] && probing(job) != Probing::kNone) return true;
  const bool known = job[kIndices] && follows_known_sort(job);
  const bool far = bytes_of_totals(job) > kL3Bytes;
  if (!known && bytes_of_totals(job) <= 2 * kL2Bytes) return false;
  if (job.edges < kFewEdges * job.groups() && !far) return false;
  const int64_t least = far ? narrowest / 2 : known ? narrowest * 3 / 4 : narrowest;
  // An edge's several weights are found after the sort, and eight bytes of them cost as much again.
  const int64_t weights = weight_bytes(job) > 4 ? weight_bytes(job) : 0;
  return job.width * 8 >= least * (8 + weights);
}

bool can_sum_in_double(const Job& job) {
  return job.op == Op::kSum && accumulator_of(job) == Type::kF32 && job.width < 8 &&
         !(job.width == 4 && is_counted(job));
}

// Totals in double need no count of their roundings, but must stay in the cache.
bool double_pays(const Job& job) {
  const int64_t cell = sizeof(double) * (job.width == 1 ? 1 : job.width <= 4 ? 4 : 8);
  const int64_t bytes = job.groups() * cell;
  if (job.width == 1)
    return bytes <= kL2Bytes / 64 || (2 * job.groups() <= job.edges && bytes <= 2 * kL2Bytes);
  // The other scatter gathers and weighs a row as it adds it.
  return !job[kIndices] && !job[kWeights] && job.edges >= kShortRun * job.groups() &&
         bytes <= kL3Bytes / 2;
}

Plan::Packing packing(const Job& job, Routes forced) {
  const PackedPanels panels(job);
  // A dot product's result holds the sum of the panels so far, which must round seldom and finely.
  const bool rounds = job[kOut].type != accumulator_of(job) || panels.count() >= kLap;
  if (panels.count() == 1 || (job.slot == Slot::kWeights && rounds)) return Plan::Packing::kNever;
  if (forced) return forced & bit(Route::kPacked) ? Plan::Packing::kAlways : Plan::Packing::kNever;
  const int64_t reads = panels.table_bytes() > 4 * kL3Bytes ? kPackedReads / 8 : kPackedReads;
  const bool pays = panels.table_bytes() > kL3Bytes && job.edges >= reads * panels.rows();
  return pays ? Plan::Packing::kIfEdgesSpread : Plan::Packing::kNever;
}

Plan plan_reduction(const Job& job, Routes forced) {
  const auto takes = [forced](Route route, bool pays) {
    return forced ? forced & bit(route) : pays;
  };
  Plan plan;
  // A product is taken in row order, since another order overflows at other places.
  if (job.op != Op::kProd && takes(Route::kSweep, !has_short_runs(job)))
    plan.add(Route::kSweep, Condition::kSorted);
  if (can_sort(job) && takes(Route::kSortAndSweep, sorting_pays(job, kSortedStreamWidth))) {
    plan.add(Route::kSortAndSweep);
  } else if (can_sort(job) && !forced && job[kIndices] && sorting_pays(job, kSortedWidth)) {
    plan.add(Route::kSortAndSweep, Condition::kOtherEndJumps);
  }
  if (plan.size) plan.packing = packing(job, forced);
  // A sort that a caller supplied may be wrong, so a scatter always comes last.
  const bool wide = can_sum_in_double(job) && takes(Route::kScatterInDouble, double_pays(job));
  plan.add(wide ? Route::kScatterInDouble : Route::kScatter);
  return plan;
}

Route only_route(const Job& job, Routes forced) {
  if (job.op == Op::kMoments) return Route::kMoments;
  if (job.op == Op::kCumsum || job.op == Op::kOthers) return Route::kScan;
  if (job.op == Op::kRank) return Route::kSortAndSelect;
  if (job.op == Op::kTop) {
    const bool pays = forced ? forced & bit(Route::kStreamTop) : job.depth <= kDeepestStream;
    const bool streams = !job[kProbe] || (pays && accumulator_of(job) != Type::kF64);
    return streams ? Route::kStreamTop : Route::kSortAndSelect;
  }
  return job.slot == Slot::kWeights && job.head_width > 1 ? Route::kDot : Route::kMap;
}

// Whether a job is a plain sum of float32 into a slot, from the two other operands.
bool is_plain(const Job& job, Slot slot, Role factor) {
  const auto single = [&](Role role) { return job[role] && job[role].type == Type::kF32; };
  return job.slot == slot && job.op == Op::kSum && job.scale == Scale::kNone && !job.has_factor() &&
         job[kIndices] && !(job[kTable] && job[kWeights]) && !job[kFill] && single(factor) &&
         single(kSegments) && single(kOut);
}

bool can_pair(const Job& sums, const Job& dots) {
  const auto sizes = [](const Job& job) {
    return std::array{job.edges, job.table_rows, job.num_segments, job.width, job.head_width};
  };
  return is_plain(sums, Slot::kTable, kWeights) && is_plain(dots, Slot::kWeights, kTable) &&
         sizes(sums) == sizes(dots) && sums.width <= kPanel &&
         can_hold(sums.width, sums.head_width);
}

}  // namespace

Type accumulator_of(const Job& job) {
  const bool selects = job[kProbe] && (job.op == Op::kRank || job.op == Op::kTop);
  const Type type = job[selects ? kProbe : kOut].type;
  return type == Type::kF64 || type == Type::kS32 ? type : Type::kF32;
}

Plan plan(const Job& job, Routes forced) {
  if (job.op <= Op::kMin && job.reduces()) return plan_reduction(job, forced);
  Plan plan;
  plan.add(only_route(job, forced));
  if (plan.steps[0].route == Route::kDot) plan.packing = packing(job, forced);
  return plan;
}

Plan plan_pair(const Job& sums, const Job& dots, Routes forced) {
  Plan plan;
  if (!can_pair(sums, dots)) return plan;
  if (!forced || forced & bit(Route::kPairedSweep))
    plan.add(Route::kPairedSweep, Condition::kSorted);
  if (forced & bit(Route::kSortAndPairedSweep)) plan.add(Route::kSortAndPairedSweep);
  // Each head's product must be moved back to its edge. With the ids in order it is cheap as it is.
  const int64_t narrowest = kSortedStreamWidth + 8 * (sums.width / sums.head_width - 1);
  if (!forced && sums.width >= narrowest && sorting_pays(sums, kSortedWidth))
    plan.add(Route::kSortAndPairedSweep, Condition::kOtherEndJumps);
  plan.packing = packing(sums, forced);
  return plan;
}

std::string describe(const Plan& plan) {
  constexpr const char* kRoutes[] = {"sweep",
                                     "sort and sweep",
                                     "scatter",
                                     "scatter in double",
                                     "paired sweep",
                                     "sort and paired sweep",
                                     "map",
                                     "dot",
                                     "scan",
                                     "moments",
                                     "stream the top",
                                     "sort and select"};
  constexpr const char* kConditions[] = {"", " if sorted", " if neither end is sorted"};
  std::string text;
  for (const Step& step : plan) {
    text += text.empty() ? "" : ", else ";
    text += kRoutes[static_cast<int>(step.route)];
    text += kConditions[static_cast<int>(step.condition)];
    if (step.condition == Condition::kAlways) break;
  }
  if (plan.packing != Plan::Packing::kNever) text += ", from packed columns if the edges spread";
  return text;
}

}  // namespace jsegment
