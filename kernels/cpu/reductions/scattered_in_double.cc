// Sums the narrowest float32 rows in any order. While the cache holds them, totals in double are
// faster than the laps of accumulators.h, and a count that lies beside its total costs no second
// miss.
#include "cpu/edges/terms.h"
#include "cpu/reductions/reductions.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

template <int N, size_t... kLane>
JSEGMENT_INLINE Vector<double, N> with_last_one(Vector<double, N> lanes,
                                                std::index_sequence<kLane...>) {
  return shuffle<kLane..., 2 * N - 1>(lanes, splat<Vector<double, N>>(1.));
}

// A group's cell has kCell doubles: its totals, and its count in the last if that is free.
// The terms are consecutive rows, or else those of an increasing list. Cells that are `far` are
// asked for early.
template <int kWidth, int kCell, bool kListed>
__attribute__((noinline)) void add_to_cells(const float* terms, const int32_t* list,
                                            const int32_t* groups, int size, double* cells,
                                            bool far) {
  const auto row_of = [=](int64_t i)
                          JSEGMENT_LAMBDA { return terms + (kListed ? list[i] : i) * kWidth; };
  const auto add_row = [=](int64_t i, const float* row) JSEGMENT_LAMBDA {
    double* cell = cells + int64_t{groups[i]} * kCell;
    if constexpr (kCell == 1) {
      *cell += *row;
    } else if constexpr (kWidth == 1) {
      store<double, 2>(cell, load<double, 2>(cell) + Vector<double, 2>{*row, 1});
    } else {
      constexpr int N = std::min(kCell, kLanes<double>);
      unrolled<kCell / N>([&](int k) JSEGMENT_LAMBDA {
        auto term = load<double, N>(row + k * N);
        if (kWidth < kCell && k == kCell / N - 1)
          term = with_last_one<N>(term, std::make_index_sequence<N - 1>{});
        store<double, N>(cell + k * N, load<double, N>(cell + k * N) + term);
      });
    }
  };
  // The spare lanes are read from the next row, which the last one may not have.
  const int whole = size - (kWidth > 1 && kWidth < kCell);
  int64_t i = 0;
  for (; i + 16 <= whole; i += 16) {
    prefetch(row_of(i), kStreamAhead, 64 * kWidth);
    prefetch(groups + i, kStreamAhead, 1);
    if (kCell > 1 && far) {
      unrolled<16>([&](int k) JSEGMENT_LAMBDA {
        prefetch(cells, groups[i + k + kFarRowsAhead] * (kCell * sizeof *cells), 1);
        add_row(i + k, row_of(i + k));
      });
    } else {
      unrolled<16>([&](int k) JSEGMENT_LAMBDA { add_row(i + k, row_of(i + k)); });
    }
  }
  for (; i < whole; ++i) add_row(i, row_of(i));
  if (i < size) {
    float last[kCell] = {};
    std::copy_n(row_of(i), kWidth, last);
    add_row(i, last);
  }
}

template <int kWidth, int kCell>
void sum_in_cells(const Job& job, int64_t parts, Pool& pool) {
  const int64_t stride = (job.groups() * kCell + 7) / 8 * 8;  // No two parts share a cache line.
  const int step = rows_in_buffer(kWidth);
  // Between padding, rows that are the terms themselves need no copy.
  const bool plain =
      job[kTable] && !job[kIndices] && !job[kWeights] && !job[kSegments] && !job.has_factor();
  const float* const table = plain ? in_place<float>(job[kTable], Index::from(0), kWidth) : nullptr;
  const Scratch<double> cells(parts * stride);
  const bool far = stride * int64_t{sizeof(double)} > kL2Bytes;
  pool.for_each(parts, [&](int64_t part) {
    double* own = cells.get() + part * stride;
    std::fill_n(own, stride, 0);
    EdgeReader reader(job);
    Buffer<float> buffer;
    const int64_t end = job.edges * (part + 1) / parts;
    for (int64_t position = job.edges * part / parts; position < end; position += kBlock) {
      reader.read(position, end).split(step, [&](const Block& block) {
        const bool listed = table && !block.row.consecutive;
        const auto add =
            listed ? add_to_cells<kWidth, kCell, true> : add_to_cells<kWidth, kCell, false>;
        add(listed ? table : compute_terms(job, block, buffer.data), block.row.list,
            block.groups(job), block.size, own, far);
      });
    }
  });

  const Output<float> output(job);
  const float fill = output.fill_value();
  pool.for_ranges(job.groups(), kTaskElements / kWidth / parts, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += step) {
      const int size = std::min<int64_t>(step, end - first);
      double* merged = cells.get() + first * kCell;
      for (int64_t part = 1; part < parts; ++part) {
#pragma omp simd
        for (int i = 0; i < size * kCell; ++i) merged[i] += merged[part * stride + i];
      }
      Buffer<float> totals;
      int32_t counts[kBlock];
#pragma omp simd
      for (int i = 0; i < size; ++i) {
        counts[i] = kCell > kWidth ? merged[i * kCell + kCell - 1] : 1;
        unrolled<kWidth>([&](int c) JSEGMENT_LAMBDA {
          const float total = merged[i * kCell + c];
          totals.data[i * kWidth + c] = counts[i] ? total : fill;
        });
      }
      output.finish(Index::from(first), size, totals.data, counts);
    }
  });
}

}  // namespace

void sum_in_double(const Job& job, Pool& pool) {
  const int64_t parts = count_parts(job);
  const bool counted = job[kFill] || job.scale != Scale::kNone;
  switch (job.width) {
    case 1: return (counted ? sum_in_cells<1, 2> : sum_in_cells<1, 1>)(job, parts, pool);
    case 2: return (counted ? sum_in_cells<2, 4> : sum_in_cells<2, 2>)(job, parts, pool);
    case 3: return sum_in_cells<3, 4>(job, parts, pool);
    case 4: return sum_in_cells<4, 4>(job, parts, pool);
    case 5: return sum_in_cells<5, 8>(job, parts, pool);
    case 6: return sum_in_cells<6, 8>(job, parts, pool);
    default: return sum_in_cells<7, 8>(job, parts, pool);
  }
}

}  // namespace jsegment
