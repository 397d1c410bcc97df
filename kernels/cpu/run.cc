// Cuts a call into jobs and picks the kernel for each.
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/panel.h"
#include "cpu/range_errors.h"
#include "cpu/short_runs.h"
#include "cpu/sorted_copy.h"
#include "cpu/terms.h"

namespace jsegment {
namespace {

// The end of each run is a mispredicted branch, which a few narrow rows do not repay. A scatter has
// none, but shares its work among threads less well.
template <class A>
bool scatters_short_runs(const Job& job) {
  const int64_t edges = job.edges, groups = job.groups(), width = job.width;
  // Unless its totals are the result, a scatter takes another pass over all the groups.
  const bool direct = job[kOut].type == kTypeOf<A>, plain = direct && job.scale == Scale::kNone;
  if (width > kNarrow || groups * width > kShortRunTotals || (groups > edges && !plain))
    return false;
  // short_runs.h has a better loop for most. It takes further passes to scale and to fill.
  const bool has_loop =
      direct && (job.op == Op::kSum || (width > 1 && !job[kIndices] && is_one_vector<A>(width)));
  if (edges * width <= kTaskElements)
    return edges <= kShortRun * groups && !(has_loop && plain && groups <= edges);
  // With an edge for each group, the rows may need only be copied.
  return direct && !has_loop && edges != groups &&
         edges < short_shared_run(width, sizeof(A)) * groups;
}

// The range errors of float32 totals that need not be errors of the result: a scale brings a large
// total back into range, and a root does so for a small one too.
int recoverable_errors(const Job& job) {
  const bool widens = job.factor == Factor::kNone || job.factor == Factor::kDeviation ||
                      job.factor == Factor::kSquare;
  if (job.scale == Scale::kNone || !widens) return 0;
  return job.scale == Scale::kRms ? kRangeErrors : FE_OVERFLOW;
}

template <class A>
void reduce(const Job& job, Pool& pool) {
  const int watched = std::is_same_v<A, float> ? recoverable_errors(job) : 0;
  // How far a failed attempt got depends on the threads, so its errors must not count.
  const auto afresh = [&](const Job& attempt) -> const Job& {
    if (watched) clear_range_errors();
    return attempt;
  };
  const auto reduce_copy = [&] {
    const SortedCopy copy(job, 0, pool);
    return reduce_sorted<A>(afresh(copy.job()), pool);
  };
  // No flag says that ids are sorted: trying costs almost nothing when they are not.
  const bool done =
      job.op != Op::kProd && !scatters_short_runs<A>(job) &&
      (reduce_sorted<A>(afresh(job), pool) || (SortedCopy::pays(job) && reduce_copy()));
  if (!done) reduce_scattered<A>(afresh(job), pool);
  if (watched && watched & range_errors()) reduce<double>(job, pool);
}

template <class A>
void run_job(const Job& job, Pool& pool) {
  if (job.op == Op::kMoments) return scalar_moments(job, pool);
  if (job.op == Op::kCumsum || job.op == Op::kOthers) return scan_rows<A>(job, pool);
  if constexpr (sizeof(A) == 4) {
    if (job.op == Op::kTop && (!job[kProbe] || job.depth <= kDeepestStream))
      return stream_top<A>(job, pool);
  }
  if (job.op == Op::kRank || job.op == Op::kTop) return select_ranks<A>(job, pool);
  if (job.reduces()) return reduce<A>(job, pool);
  if (job.slot == Slot::kWeights && job.head_width > 1) return dot_rows<A>(job, pool);
  Job rows = job;
  if (job.slot == Slot::kWeights) rows.arrays[kOut].data += job.column * bytes_of(job[kOut].type);
  map_rows<A>(rows, pool);
}

}  // namespace

void run(const Call& call, Pool& pool) {
  const Job& first = call.first;
  prefer_huge_pages(first[kOut].data, call.examples * call.example_bytes[kOut]);
  const Type type = first[first.op == Op::kRank || first.op == Op::kTop ? kProbe : kOut].type;
  const auto kernel = type == Type::kF64   ? run_job<double>
                      : type == Type::kS32 ? run_job<int32_t>
                                           : run_job<float>;
  const int64_t width = std::min(first.width, panel_width(first));
  const int64_t panels = (first.width + width - 1) / width, jobs = call.examples * panels;
  if (jobs == 1) return kernel(first, pool);

  const auto run_jobs = [&](int64_t begin, int64_t end, Pool& threads) {
    for (int64_t i = begin; i < end; ++i) {
      if (panels == 1) {
        kernel(call.example(i), threads);
      } else {
        kernel(panel(call.example(i / panels), i % panels * width, width), threads);
      }
    }
  };
  // Threads share out the jobs or the work inside each. The bits are the same either way.
  const int64_t elements = (first.edges + first.groups()) * width;
  if (elements > kLargeJob && jobs < kJobsPerThread * pool.threads())
    return run_jobs(0, jobs, pool);
  pool.for_ranges(jobs, kTaskElements / (elements + kJobOverhead) + 1,
                  [&](int64_t begin, int64_t end) {
                    Pool caller;
                    run_jobs(begin, end, caller);
                  });
}

}  // namespace jsegment
