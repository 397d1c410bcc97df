// Sums the narrowest float32 rows in any order. While the cache holds them, totals in double are
// faster than the laps of accumulators.h, and a count that lies beside its total costs no second
// miss.
#pragma once

#include "cpu/kernels.h"
#include "cpu/memory.h"
#include "cpu/terms.h"

namespace jsegment {

// A group's cell is one vector of kCell doubles: its totals, and then its count if there is room.
// The terms are consecutive rows, or else those of an increasing list.
template <int kWidth, int kCell, bool kListed>
__attribute__((noinline)) void add_to_cells(const float* terms, const int32_t* list,
                                            const int32_t* groups, int size, double* cells) {
  const auto row_of = [=](int64_t i)
                          JSEGMENT_LAMBDA { return terms + (kListed ? list[i] : i) * kWidth; };
  using Floats = Vector<float, 4>;
  const auto add_one = [=](int64_t i, bool last) JSEGMENT_LAMBDA {
    double* cell = cells + int64_t{groups[i]} * kCell;
    const float* row = row_of(i);
    if constexpr (kCell == 1) {
      *cell += *row;
    } else if constexpr (kWidth == 1) {
      store<double, 2>(cell, load<double, 2>(cell) + Vector<double, 2>{*row, 1});
    } else if constexpr (kWidth == kCell) {
      store<double, kCell>(cell, load<double, kCell>(cell) + load<double, kCell>(row));
    } else {
      // The lanes past a row are those of the next one, if there is any.
      const Floats read = last ? Floats{row[0], row[1], row[kWidth - 1]} : load<float, 4>(row);
      const Floats term = shuffle<0, 1, kWidth == 3 ? 2 : 6, 7>(read, splat<Floats>(1.f));
      store<double, 4>(cell, load<double, 4>(cell) + convert<double, float, 4>(term));
    }
  };
  int64_t i = 0;
  for (; i + 16 < size + (kWidth == 1 || kWidth == kCell); i += 16) {
    prefetch(row_of(i), kStreamAhead, 64 * kWidth);
    prefetch(groups + i, kStreamAhead, 1);
    unrolled<16>([&](int k) JSEGMENT_LAMBDA { add_one(i + k, false); });
  }
  for (; i < size; ++i) add_one(i, true);
}

template <int kWidth, int kCell>
void sum_in_cells(const Job& job, int64_t parts, Pool& pool) {
  const int64_t stride = (job.groups() * kCell + 7) / 8 * 8;  // No two parts share a cache line.
  const int step = rows_in_buffer(kWidth);
  // Between padding, rows that are the terms themselves need no copy.
  const bool plain = job[kTable] && !job[kIndices] && !job[kWeights] && !job[kSegments] &&
                     job.factor == Factor::kNone;
  const float* const table = plain ? in_place<float>(job[kTable], Index::from(0), kWidth) : nullptr;
  const Scratch<double> cells(parts * stride);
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
            block.groups(job), block.size, own);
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

inline bool is_counted(const Job& job) { return job[kFill] || job.scale != Scale::kNone; }

inline bool cells_pay(const Job& job) {
  if (job.width == 1) {
    return job.groups() <=
           std::clamp(job.edges / kEdgesForParts, kFewestDoubleCells, kMostDoubleCells);
  }
  // The loops of accumulators.h gather and weigh a row as they add it.
  return job.width + is_counted(job) <= 4 && !job[kIndices] && !job[kWeights] &&
         job.groups() <= std::min(job.edges / kEdgesForWideCell, kMostWideCells);
}

// The edges are cut into `parts`, each with totals of its own.
inline void sum_narrow(const Job& job, int64_t parts, Pool& pool) {
  const bool counted = is_counted(job);
  switch (job.width) {
    case 1: return (counted ? sum_in_cells<1, 2> : sum_in_cells<1, 1>)(job, parts, pool);
    case 2: return (counted ? sum_in_cells<2, 4> : sum_in_cells<2, 2>)(job, parts, pool);
    case 3: return sum_in_cells<3, 4>(job, parts, pool);
    default: return sum_in_cells<4, 4>(job, parts, pool);
  }
}

}  // namespace jsegment
