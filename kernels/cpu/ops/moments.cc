// The mean and the variance of scalars, in one pass. Each segment sums its rows' distances from the
// first of them, and their squares, in double: float32 rows then leave nothing to cancel.
#include <cmath>

#include "cpu/edges/rows.h"
#include "cpu/ops/ops.h"
#include "cpu/reductions/reductions.h"
#include "cpu/vectors/combine.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

struct Cell {
  double sums[2];  // Of the distances, and of their squares.
  double first;
  int64_t count;

  // While cells are kOftenEmpty, a branch would be mispredicted.
  template <bool kOftenEmpty>
  JSEGMENT_INLINE void add(double x) {
    if constexpr (kOftenEmpty) {
      // An empty cell's bits are all 0.
      const int64_t fresh = bit_cast<int64_t>(x) & -int64_t{count++ == 0};
      first = bit_cast<double>(bit_cast<int64_t>(first) | fresh);
    } else if (__builtin_expect(count++ == 0, 0)) {
      first = x;
    }
    const double distance = x - first;
    store<double, 2>(sums,
                     load<double, 2>(sums) + Vector<double, 2>{distance, distance * distance});
  }

  void add_run(const float* x, int size) {
    constexpr int N = kLanes<double>;
    if (count == 0) first = x[0];
    Vector<double, N> distances{}, squares{};
    int i = 0;
    for (; i + N <= size; i += N) {
      const auto distance = load<double, N>(x + i) - first;
      distances += distance;
      squares += distance * distance;
    }
    double total = fold_lanes<Sum, double, N>(distances),
           square = fold_lanes<Sum, double, N>(squares);
    for (; i < size; ++i) {
      const double distance = double{x[i]} - first;
      total += distance;
      square += distance * distance;
    }
    sums[0] += total;
    sums[1] += square;
    count += size;
  }

  // With no branch, so that a loop of these is vectorised. An empty cell's sums are 0.
  JSEGMENT_INLINE void merge(const Cell& other) {
    first = count ? first : other.first;
    const double shift = other.count ? other.first - first : 0, more = other.count;
    sums[1] += other.sums[1] + shift * (2 * other.sums[0] + more * shift);
    sums[0] += other.sums[0] + more * shift;
    count += other.count;
  }
};

template <bool kOftenEmpty>
void add_rows(const float* x, const int32_t* ids, int64_t size, Cell* cells, bool cached) {
  const int32_t* const later = ids + kFarRowsAhead;
  const auto add = [&](int64_t i) JSEGMENT_LAMBDA { cells[ids[i]].add<kOftenEmpty>(x[i]); };
  int64_t i = 0;
  for (; i + 16 <= size; i += 16) {
    prefetch(x + i, kStreamAhead, 1);
    prefetch(ids + i, kStreamAhead, 1);
    if (!cached) unrolled<16>([&](int k) JSEGMENT_LAMBDA { prefetch(cells + later[i + k], 0, 1); });
    unrolled<16>([&](int k) JSEGMENT_LAMBDA { add(i + k); });
  }
  for (; i < size; ++i) add(i);
}

void accumulate(const Job& job, Range edges, Range owned, bool in_runs, Cell* cells) {
  std::fill_n(cells + owned.begin, owned.size(), Cell{});
  const bool cached = owned.size() * sizeof(Cell) <= kL2Bytes / 2;
  EdgeReader reader(job, owned);
  Buffer<float> buffer;
  Runs runs;
  for (int64_t position = edges.begin; position < edges.end; position += kBlock) {
    const Block block = reader.read(position, edges.end);
    const float* x = fetch(job[kProbe], block.row, block.size, 1, buffer.data);
    const int32_t* ids = block.segment.list;
    const bool few = in_runs && block.size &&
                     static_cast<uint32_t>(ids[block.size - 1] - ids[0]) < kBlock / kShortRun;
    if (few && std::is_sorted(ids, ids + std::min(block.size, kPiece)) &&
        runs.find(ids, block.size)) {
      for (int i = 0; i < runs.count; ++i) {
        prefetch(x + runs.start[i], kStreamAhead, 128);
        cells[runs.group[i]].add_run(x + runs.start[i], runs.start[i + 1] - runs.start[i]);
      }
      continue;
    }
    const bool early = position - edges.begin < kFewEdges * job.num_segments;
    (early ? add_rows<true> : add_rows<false>)(x, ids, block.size, cells, cached);
  }
}

// Merges each part's cells into the first's, and writes the result's three rows.
void finish(const Job& job, Range groups, Cell* cells, int64_t parts, int64_t stride) {
  for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
    for (int64_t i = groups.begin; i < groups.end; ++i) cells[i].merge(cells[part * stride + i]);
  }
  float *const centers = job[kOut].as<float>(), *const rests = centers + job.num_segments;
  float* const spreads = rests + job.num_segments;
  const auto write = [&](const auto& spread) {
#pragma omp simd
    for (int64_t i = groups.begin; i < groups.end; ++i) {
      const double first = cells[i].first, count = cells[i].count ? cells[i].count : 1;
      const double mean = cells[i].sums[0] / count, square = cells[i].sums[1] / count;
      const double variance = square - mean * mean;
      const float center = first + mean;
      centers[i] = center;
      rests[i] = first - center + mean;
      spreads[i] = spread(variance < 0 ? 0 : variance);
    }
  };
  if (job.scale == Scale::kRms) return write([](double x) { return std::sqrt(x); });
  write([](double x) { return x; });
}

}  // namespace

void scalar_moments(const Job& job, Pool& pool) {
  const int64_t groups = job.num_segments, stride = (groups + 7) / 8 * 8;  // Whole cache lines.
  // Cells are large, so each part must have more edges than those of a sum.
  const int64_t parts = std::max(count_parts(job) / 2, std::min<int64_t>(count_parts(job), 2));
  const Scratch<Cell> cells(parts * stride);
  prefer_huge_pages(cells.get(), parts * stride * sizeof(Cell));
  // With too few edges for two parts, each thread takes those of some groups. None looks for runs,
  // since what it found, and so the bits, would depend on the threads.
  const bool owned = parts == 1 && groups * sizeof(Cell) > kL2Bytes && !starts_sorted(job);
  const std::vector<Range> owners = share_groups(job, owned ? pool.threads() : 1, 8);
  pool.for_each(parts * owners.size(), [&](int64_t task) {
    const int64_t part = task % parts;
    const Range edges{job.edges * part / parts, job.edges * (part + 1) / parts};
    accumulate(job, edges, owners[task / parts], !owned, cells.get() + part * stride);
  });
  pool.for_ranges(groups, kTaskElements / kSelectionCost, [&](int64_t begin, int64_t end) {
    finish(job, {begin, end}, cells.get(), parts, stride);
  });
}

}  // namespace jsegment
