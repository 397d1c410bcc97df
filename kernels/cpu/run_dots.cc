#include "cpu/run_dots.h"

#include <utility>

#include "cpu/held_row.h"
#include "cpu/prefetch.h"

namespace jsegment {
namespace {

// The rows at one end of a block's edges.
struct End {
  const char* data;
  int64_t row_bytes, rows;
  const int32_t* list;

  JSEGMENT_INLINE const float* row(int64_t number) const {
    return reinterpret_cast<const float*>(data + number * row_bytes);
  }
};

// Guesses from the first entry, the middle one and the last.
bool has_long_runs(const int32_t* list, uint32_t size) {
  const auto span = [&](uint32_t i) { return static_cast<uint32_t>(list[i] - list[0]); };
  return span(size / 2) <= span(size - 1) && span(size - 1) < size / kHeldRun;
}

template <class Held>
__attribute__((noinline)) void multiply_runs(Held held, const End shared, const End other,
                                             int64_t size, int64_t bytes, float* to) {
  constexpr int kLines = (Held::kVectors * kVectorBytes + 63) / 64;
  const int64_t lead = rows_ahead_of_pair(other.rows * other.row_bytes, 64 * kLines);
  const bool straddles = other.rows * other.row_bytes > kFarTableBytes &&
                         can_straddle(other.data, other.row_bytes, bytes, kLines);
  const int32_t* const later = other.list + lead;
  Products products(to);
  Floats* next = products.begin();
  for (int64_t i = 0; i < size; next = products.fold_many(next)) {
    const int32_t number = shared.list[i];
    const int64_t end = std::min(size, i + Held::kLongestPiece);
    for (const End& each : {shared, other}) prefetch(each.list + i, kSweptListAhead, 128);
    prefetch(shared.data, shared.list[i + kAhead] * shared.row_bytes, 64 * kLines + 1);
    held.hold(shared.row(number));
    do {
      prefetch_row(Cache::kFirst, other.data, later[i] * other.row_bytes, Int<kLines>{});
      if (straddles)
        prefetch_row(Cache::kFirst, other.data, later[i] * other.row_bytes + bytes - 1, Int<1>{});
      held.multiply(other.row(other.list[i]), next, [](int, Floats) {});
      next += Held::kHeads;
    } while (++i < end && shared.list[i] == number);
  }
  products.fold_all(next);
}

}  // namespace

bool dot_runs(const Job& job, const Block& block, float* to) {
  const int64_t bytes = job.width * sizeof(float);
  if (bytes <= kUnrolledRowBytes || !can_hold(job.width, job.head_width)) return false;
  const Array &table = job[kTable], &segments = job[kSegments];
  End shared{segments.data, segments.row_bytes(), job.num_segments, block.segment.list};
  End other{table.data + block.row.first * table.row_bytes(), table.row_bytes(),
            job[kIndices] ? job.table_rows : job.edges, block.row.list};
  if (!has_long_runs(shared.list, block.size)) std::swap(shared, other);
  if (!has_long_runs(shared.list, block.size)) return false;
  with_held_row<kLoneHeadVectors, false>(job.width, job.head_width, [&](auto held) {
    if constexpr (decltype(held)::kVectors * kVectorBytes > kUnrolledRowBytes)
      multiply_runs(held, shared, other, block.size, bytes, to);
  });
  return true;
}

}  // namespace jsegment
