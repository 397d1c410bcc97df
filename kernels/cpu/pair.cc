// Chooses between one pass and two for a weighted gather's gradients.
#include <array>

#include "cpu/held_row.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/paired_sweep.h"
#include "cpu/sorted_dots.h"

namespace jsegment {
namespace {

// Whether a job is a plain sum of float32 into a slot, from the two other operands.
bool is_plain(const Job& job, Slot slot, Role factor) {
  const auto single = [&](Role role) { return job[role] && job[role].type == Type::kF32; };
  return job.slot == slot && job.op == Op::kSum && job.scale == Scale::kNone && !job.has_factor() &&
         job[kIndices] && !(job[kTable] && job[kWeights]) && !job[kFill] && single(factor) &&
         single(kSegments) && single(kOut);
}

// Whether the jobs read the same rows at the same edges, and a paired sweep takes those.
bool are_pair(const Job& sums, const Job& dots) {
  for (const Role role : {kIds, kIndices, kSegments}) {
    if (sums[role].data != dots[role].data || sums[role].type != dots[role].type) return false;
  }
  const auto sizes = [](const Job& job) {
    return std::array{job.edges, job.table_rows, job.num_segments, job.width, job.head_width};
  };
  return is_plain(sums, Slot::kTable, kWeights) && is_plain(dots, Slot::kWeights, kTable) &&
         sizes(sums) == sizes(dots) && sums.width <= kPanel &&
         can_hold(sums.width, sums.head_width);
}

bool repays_sort(const Job& sums) {
  const int64_t totals = sums.groups() * sums.width, heads = sums.width / sums.head_width;
  if (totals <= kSortGathered.fewest_totals || !has_runs_to_copy(sums)) return false;
  const PairThreshold& rule = starts_near(sums, kIds) ? kPairNear : kPairShuffled;
  const int64_t narrowest = totals > rule.far_totals ? rule.far_width : rule.width;
  return sums.width >= narrowest + (heads - 1) * rule.width_per_head;
}

bool sweep_copy(const Job& sums, const Job& dots, Pool& pool) {
  const SortedCopy copy(sums, dots[kOut].row_bytes(), pool);
  Job sorted = dots;
  sorted.arrays[kOut].data = copy.results();
  if (!sweep_pair(copy.job(), sorted, pool)) return false;
  put_back<float>(copy, dots, pool);
  return true;
}

}  // namespace

void run_pair(const Call& table, const Call& weights, Pool& pool) {
  const Job &sums = table.first, &dots = weights.first;
  if (table.examples == 1 && weights.examples == 1 && are_pair(sums, dots)) {
    for (const Call* call : {&table, &weights})
      prefer_huge_pages(call->first[kOut].data, call->example_bytes[kOut]);
    if (sweep_pair(sums, dots, pool) || (repays_sort(sums) && sweep_copy(sums, dots, pool))) return;
  }
  run(table, pool);
  run(weights, pool);
}

}  // namespace jsegment
