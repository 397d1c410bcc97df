// The mean and the variance of scalars, in one pass. Each segment sums its rows' distances from the
// first of them, and their squares, in double: float32 rows then leave nothing to cancel.
#include <cmath>

#include "cpu/combine.h"
#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/rows.h"

namespace jsegment {
namespace {

struct Cell {
  double sums[2];  // Of the distances, and of their squares.
  double first;
  int64_t count;

  JSEGMENT_INLINE void add(double x) {
    if (__builtin_expect(count++ == 0, 0)) first = x;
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

  void merge(const Cell& other) {
    if (other.count == 0) return;
    if (count == 0) first = other.first;
    const double shift = other.first - first;
    sums[1] += other.sums[1] + shift * (2 * other.sums[0] + other.count * shift);
    sums[0] += other.sums[0] + other.count * shift;
    count += other.count;
  }
};

void accumulate(const Job& job, Range edges, Cell* cells) {
  std::fill_n(cells, job.num_segments, Cell{});
  const bool cached = job.num_segments * sizeof(Cell) <= kCachedTableBytes;
  const int lead = far_totals_ahead();
  EdgeReader reader(job);
  Buffer<float> buffer;
  Runs runs;
  for (int64_t position = edges.begin; position < edges.end; position += kBlock) {
    const Block block = reader.read(position, edges.end);
    const float* x = fetch(job[kProbe], block.row, block.size, 1, buffer.data);
    const int32_t* ids = block.segment.list;
    const bool few =
        block.size && static_cast<uint32_t>(ids[block.size - 1] - ids[0]) < kBlock / kShortRun;
    if (few && runs.find(ids, block.size)) {
      for (int i = 0; i < runs.count; ++i) {
        prefetch(x + runs.start[i], kStreamAhead, 128);
        cells[runs.group[i]].add_run(x + runs.start[i], runs.start[i + 1] - runs.start[i]);
      }
      continue;
    }
    int i = 0;
    for (; i + 16 <= block.size; i += 16) {
      prefetch(x + i, kStreamAhead, 1);
      prefetch(ids + i, kStreamAhead, 1);
      if (!cached)
        unrolled<16>([&](int k) JSEGMENT_LAMBDA { prefetch(cells + ids[i + k + lead], 0, 1); });
      unrolled<16>([&](int k) JSEGMENT_LAMBDA { cells[ids[i + k]].add(x[i + k]); });
    }
    for (; i < block.size; ++i) cells[ids[i]].add(x[i]);
  }
}

}  // namespace

void scalar_moments(const Job& job, Pool& pool) {
  const int64_t groups = job.num_segments, stride = (groups + 7) / 8 * 8;  // Whole cache lines.
  // Cells are large, so each part must have more edges than those of a sum.
  const int64_t parts = std::max(count_parts(job) / 2, std::min<int64_t>(count_parts(job), 2));
  const Scratch<Cell> cells(parts * stride);
  prefer_huge_pages(cells.get(), parts * stride * sizeof(Cell));
  pool.for_each(parts, [&](int64_t part) {
    const Range edges{job.edges * part / parts, job.edges * (part + 1) / parts};
    accumulate(job, edges, cells.get() + part * stride);
  });
  float* out = job[kOut].as<float>();
  pool.for_ranges(groups, kTaskElements / kSelectionCost, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      Cell cell = cells.get()[group];
      for (int64_t part = 1; part < parts; ++part) cell.merge(cells.get()[part * stride + group]);
      const double count = std::max<int64_t>(cell.count, 1), mean = cell.sums[0] / count;
      const double variance = std::max(cell.sums[1] / count - mean * mean, 0.0);
      const float center = cell.first + mean;
      out[group] = center;
      out[groups + group] = cell.first - center + mean;
      out[2 * groups + group] = job.scale == Scale::kRms ? std::sqrt(variance) : variance;
    }
  });
}

}  // namespace jsegment
