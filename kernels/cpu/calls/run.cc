#include "cpu/calls/run.h"

#include "cpu/edges/packed_panels.h"
#include "cpu/edges/panel.h"
#include "cpu/edges/sorted_copy.h"
#include "cpu/ops/ops.h"
#include "cpu/reductions/reductions.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

std::atomic<Routes> routes_that_ran{0};

void note(Route route) {
  if (!(routes_that_ran.load(std::memory_order_relaxed) & bit(route)))
    routes_that_ran |= bit(route);
}

// No flag says that ids are sorted: to try costs almost nothing when they are not.
bool may_hold(Condition condition, const Job& job) {
  if (condition == Condition::kSorted) return starts_sorted(job);
  return condition == Condition::kAlways || !starts_near(job, job.by_ids() ? kIndices : kIds);
}

// Calls body(job), or else on each of its packed panels. Returns false if that does.
template <class Body>
bool in_panels(const Plan& plan, const Job& job, Pool& pool, const Body& body) {
  if (plan.packing == Plan::Packing::kNever || job.edges == 0) return body(job);
  const PackedPanels panels(job);
  if (plan.packing == Plan::Packing::kIfEdgesSpread && !panels.edges_spread()) return body(job);
  note(Route::kPacked);
  return panels.for_each(pool, body);
}

// The range errors of float32 totals that need not be errors of the result: a scale brings a large
// total back into range, and a root does so for a small one too.
int recoverable_errors(const Job& job) {
  const bool widens = job.factor == Factor::kNone || job.factor == Factor::kDeviation ||
                      job.factor == Factor::kSquare;
  if (job.op > Op::kMin || !job.reduces() || job.scale == Scale::kNone || !widens) return 0;
  return job.scale == Scale::kRms ? kRangeErrors : FE_OVERFLOW;
}

// Returns false, with the output in any state, if the edges turn out not to be sorted.
template <class A>
bool take(Route route, const Plan& plan, const Job& job, Pool& pool) {
  const auto sweep = [&](const Job& columns) { return reduce_sorted<A>(columns, pool); };
  switch (route) {
    case Route::kSweep: return in_panels(plan, job, pool, sweep);
    case Route::kSortAndSweep: {
      const SortedCopy copy(job, 0, pool);
      return copy.job().edges && in_panels(plan, copy.job(), pool, sweep);
    }
    case Route::kScatter: reduce_scattered<A>(job, pool); break;
    case Route::kScatterInDouble:
      // A second run, after an overflow, needs its terms and its scale in double too.
      std::is_same_v<A, float> ? sum_in_double(job, pool) : reduce_scattered<A>(job, pool);
      break;
    case Route::kMap: {
      Job rows = job;
      if (job.slot == Slot::kWeights)
        rows.arrays[kOut].data += job.column * bytes_of(job[kOut].type);
      map_rows<A>(rows, pool);
      break;
    }
    case Route::kDot:
      return in_panels(plan, job, pool, [&](const Job& columns) {
        dot_rows<A>(columns, pool);
        return true;
      });
    case Route::kScan: scan_rows<A>(job, pool); break;
    case Route::kMoments: scalar_moments(job, pool); break;
    case Route::kStreamTop:
      if constexpr (sizeof(A) == 4) stream_top<A>(job, pool);
      break;
    case Route::kSortAndSelect: select_ranks<A>(job, pool); break;
    default: return false;
  }
  return true;
}

template <class A>
void run_job(const Job& job, Pool& pool, Routes forced) {
  const int watched = std::is_same_v<A, float> ? recoverable_errors(job) : 0;
  const Plan chosen = plan(job, forced);
  for (const Step& step : chosen) {
    // How far a failed step got depends on the threads, so its errors must not count.
    if (watched) clear_range_errors();
    if (!may_hold(step.condition, job) || !take<A>(step.route, chosen, job, pool)) continue;
    note(step.route);
    break;
  }
  if (watched && watched & range_errors()) run_job<double>(job, pool, forced);
}

bool take_pair(Route route, const Plan& plan, const Job& sums, const Job& dots, Pool& pool) {
  const auto sweep = [&](const Job& sums, const Job& dots) {
    return in_panels(plan, sums, pool,
                     [&](const Job& columns) { return sweep_pair(columns, dots, pool); });
  };
  if (route == Route::kPairedSweep) return sweep(sums, dots);
  const SortedCopy copy(sums, dots[kOut].row_bytes(), pool);
  Job sorted = dots;
  sorted.arrays[kOut].data = copy.results();
  if (!copy.job().edges || !sweep(copy.job(), sorted)) return false;
  copy.put_back(dots, pool);
  return true;
}

bool read_the_same(const Call& table, const Call& weights) {
  const auto same = [&](Role role) {
    const Array &a = table.first[role], &b = weights.first[role];
    return a.data == b.data && a.type == b.type;
  };
  return table.examples == 1 && weights.examples == 1 && same(kIds) && same(kIndices) &&
         same(kSegments);
}

}  // namespace

void run(const Call& call, Pool& pool, Routes forced) {
  const Job& first = call.first;
  prefer_huge_pages(first[kOut].data, call.examples * call.example_bytes[kOut]);
  const Type type = accumulator_of(first);
  const auto kernel = type == Type::kF64   ? run_job<double>
                      : type == Type::kS32 ? run_job<int32_t>
                                           : run_job<float>;
  const int64_t width = std::min(first.width, panel_width(first));
  const int64_t panels = parts_of(first.width, width), jobs = call.examples * panels;
  if (jobs == 1) return kernel(first, pool, forced);

  const auto run_jobs = [&](int64_t begin, int64_t end, Pool& threads) {
    for (int64_t i = begin; i < end; ++i) {
      if (panels == 1) {
        kernel(call.example(i), threads, forced);
      } else {
        kernel(panel(call.example(i / panels), i % panels * width, width), threads, forced);
      }
    }
  };
  // Threads share out the jobs or the work inside each. The bits are the same either way.
  const int64_t elements = (first.edges + first.groups()) * width;
  if (elements > kLargeJob && jobs < kTasksPerThread / 2 * pool.threads())
    return run_jobs(0, jobs, pool);
  pool.for_ranges(jobs, kTaskElements / (elements + kJobCost) + 1, [&](int64_t begin, int64_t end) {
    Pool caller;
    run_jobs(begin, end, caller);
  });
}

void run_pair(const Call& table, const Call& weights, Pool& pool, Routes forced) {
  const Job &sums = table.first, &dots = weights.first;
  const Plan chosen = read_the_same(table, weights) ? plan_pair(sums, dots, forced) : Plan();
  for (const Step& step : chosen) {
    if (!may_hold(step.condition, sums)) continue;
    for (const Call* call : {&table, &weights})
      prefer_huge_pages(call->first[kOut].data, call->example_bytes[kOut]);
    if (take_pair(step.route, chosen, sums, dots, pool)) return note(step.route);
  }
  run(table, pool, forced);
  run(weights, pool, forced);
}

Plan first_plan(const Job& job) {
  Job first = job;
  first.width = std::min(job.width, panel_width(job));
  return plan(first, 0);
}

Routes take_routes_that_ran() { return routes_that_ran.exchange(0); }

}  // namespace jsegment
