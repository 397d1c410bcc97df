#include "cpu/edges/rows.h"

#include <algorithm>
#include <cmath>

#include "cpu/edges/lists.h"
#include "cpu/vectors/combine.h"

namespace jsegment {
namespace {

// Like with_stored, and also for the conversions that widen the accumulator or leave integers.
template <class A, class Body>
JSEGMENT_INLINE void with_any_stored(Type type, const Body& body) {
  if constexpr (std::is_floating_point_v<A>) {
    if (type == Type::kF32) return body(float{});
    if (type == Type::kS32) return body(int32_t{});
    if (type == Type::kBF16) return body(BFloat16{});
    if (type == Type::kF16) return body(Float16{});
  }
  body(A{});
}

template <class A, class To, class From>
JSEGMENT_INLINE void copy(To* to, const From* from, int64_t size) {
  for_columns<A>(size, [&](auto lanes, int64_t i)
                           JSEGMENT_LAMBDA { store<A, lanes>(to + i, load<A, lanes>(from + i)); });
}

// Calls body(copy_row, most), where copy_row(to, from) copies `width` elements. Its last vector
// overlaps the one before it. For up to two it has no loop, and `most`, which is at least `width`,
// is a constant.
template <class A, int N = kLanes<A>, class Body>
JSEGMENT_INLINE void with_row_copy(int64_t width, const Body& body) {
  if (N == kLanes<A> && width > 2 * N) {
    return body(
        [=](auto* to, const auto* from) JSEGMENT_LAMBDA {
          for (int64_t c = 0; c < width - N; c += N) copy<A>(to + c, from + c, N);
          copy<A>(to + width - N, from + width - N, N);
        },
        width);
  }
  if constexpr (N > 1) {
    if (width < N) return with_row_copy<A, N / 2>(width, body);
    if (width > N) {
      return body(
          [=](auto* to, const auto* from) JSEGMENT_LAMBDA {
            copy<A>(to, from, N);
            copy<A>(to + width - N, from + width - N, N);
          },
          Int<2 * N>{});
    }
  }
  body([](auto* to, const auto* from) JSEGMENT_LAMBDA { copy<A>(to, from, N); }, Int<N>{});
}

// Copies kLanes<A> scalars with one load and a shuffle, if they all lie in the window that ends at
// the last of them, as those of sorted ids mostly do.
template <class A, class T>
JSEGMENT_INLINE bool copy_from_window(A* to, const T* from, const int32_t* list) {
  if constexpr (kHasPermute && sizeof(A) == 4) {
    const int32_t first = list[kIdLanes - 1] - (kIdLanes - 1);
    const Ints lanes = ints(list) - first;
    if (first < 0 || within(lanes, {0, kIdLanes}) != first_lanes(kIdLanes)) return false;
    store<A, kIdLanes>(to,
                       (Vector<A, kIdLanes>)permute((Ints)load<A, kIdLanes>(from + first), lanes));
    return true;
  }
  return false;
}

template <class A, class T>
JSEGMENT_INLINE void gather_scalars(A* to, const T* from, const int32_t* list, int size) {
  constexpr int N = sizeof(A) == 4 ? kLanes<A> : 8;
  const bool near = size >= N && is_near(list, size);
  int64_t i = 0;
  for (; i + N <= size; i += N) {
    prefetch(list + i, kStreamAhead, 1);
    if (near && copy_from_window(to + i, from, list + i)) continue;
    prefetch(from + list[i], kStreamAhead, 1);  // The list often increases.
    unrolled<N>([&](int k) JSEGMENT_LAMBDA { copy<A>(to + i + k, from + list[i + k], 1); });
  }
  for (; i < size; ++i) copy<A>(to + i, from + list[i], 1);
}

// Copies most of some rows of whole vectors, several in each turn, and returns how many.
template <int kWidth, class A, class T>
JSEGMENT_INLINE int64_t gather_vectors(A* to, const T* from, int64_t stride, const int32_t* list,
                                       int size) {
  constexpr int kTurn = 8;
  const auto expect = [=](int64_t i) JSEGMENT_LAMBDA {
    prefetch(from, list[i + 2 * kRowsAhead] * stride * sizeof(T), kWidth * sizeof(T));
  };
  const bool near = is_near(list, size);
  int64_t i = 0;
  for (; i + kTurn <= size; i += kTurn) {
    prefetch_list(list + i);
    prefetch(to + i * kWidth, kStreamAhead, kTurn * kWidth * sizeof(A));  // It may be the result.
    unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA {
      if (k == 0 || !near) expect(i + k);
    });
    unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA {
      copy<A>(to + (i + k) * kWidth, from + list[i + k] * stride, kWidth);
    });
  }
  return i;
}

// A row with no terms holds the fill, which stays as it is.
template <class A>
void take_roots(A* totals, const int32_t* counts, int size, int64_t width) {
  for (int begin = 0, end; begin < size; begin = end + 1) {
    end = std::find(counts + begin, counts + size, 0) - counts;
#pragma omp simd
    for (int64_t i = begin * width; i < end * width; ++i) totals[i] = std::sqrt(totals[i]);
  }
}

}  // namespace

template <class A>
const A* fetch(const Array& array, Index rows, int size, int64_t width, A* buffer) {
  if (const A* direct = in_place<A>(array, rows, width)) return direct;
  const int64_t stride = array.stride;
  if (array.type == Type::kU8) {  // Bools.
    const bool dense = rows.consecutive && stride == width;
    for (int64_t i = 0, length = dense ? size * width : width; i < (dense ? 1 : size); ++i) {
      const uint8_t* from = array.as<uint8_t>() + rows[i] * stride;
#pragma omp simd
      for (int64_t c = 0; c < length; ++c) buffer[i * width + c] = from[c];
    }
    return buffer;
  }
  with_any_stored<A>(array.type, [=](auto stored) {
    using T = decltype(stored);
    const T* from = array.as<T>() + rows.first * stride;
    if (rows.consecutive && stride == width) {
      return for_columns<A>(size * width, [&](auto lanes, int64_t i) JSEGMENT_LAMBDA {
        prefetch(from + i, kStreamAhead, 1);
        store<A, lanes>(buffer + i, load<A, lanes>(from + i));
      });
    }
    if (stride == 1) return gather_scalars(buffer, from, rows.list, size);
    with_row_copy<A>(width, [=](auto copy_row, auto most) {
      int64_t i = 0;
      if constexpr (!std::is_integral_v<decltype(most)>) {
        if constexpr (most < kNarrow) {
          if (width == most) i = gather_vectors<most>(buffer, from, stride, rows.list, size);
        }
      }
      for (; i < size; ++i) {
        prefetch(from, rows.list[i + kRowsAhead] * stride * sizeof(T), most * sizeof(T));
        copy_row(buffer + i * width, from + rows.list[i] * stride);
      }
    });
  });
  return buffer;
}

template <class A>
void deposit(const Array& array, Index rows, int size, int64_t width, const A* values) {
  const int64_t stride = array.stride;
  with_any_stored<A>(array.type, [=](auto stored) {
    auto* to = array.as<decltype(stored)>() + rows.first * stride;
    if (rows.consecutive && stride == width) {
      copy<A>(to, values, size * width);
      // The next rows, so that their stores do not wait for memory.
      return prefetch(to + size * width, 0, size * width * sizeof *to);
    }
    with_row_copy<A>(width, [=](auto copy_row, auto) {
      for (int64_t i = 0; i < size; ++i) copy_row(to + rows.list[i] * stride, values + i * width);
    });
  });
}

template <class A>
Output<A>::Output(const Job& job) : out_(job[kOut]), width_(job.width), scale_(job.scale) {
  if (job.op == Op::kProd) fill_ = 1;
  if (job.op == Op::kMax) fill_ = Max::kIdentity<A>;
  if (job.op == Op::kMin) fill_ = Min::kIdentity<A>;
  if (job[kFill]) fill_ = *fetch(job[kFill], Index::from(0), 1, 1, &fill_);
}

template <class A>
void Output<A>::fill(Range rows) const {
  const int64_t stride = out_.stride, width = width_;
  const A value = fill_;
  with_any_stored<A>(out_.type, [&](auto stored) {
    auto* to = out_.as<decltype(stored)>();
    if (stride == width) return set(to + rows.begin * width, value, rows.size() * width);
    for (int64_t row = rows.begin; row < rows.end; ++row) set(to + row * stride, value, width);
  });
}

template <class A>
void Output<A>::fill_around(Range range, Index rows, int size) const {
  if (width_ <= kRefilledWidth && range.size() > size) return fill(range);
  fill_between(range, rows, size);
}

template <class A>
void Output<A>::fill_between(Range range, Index rows, int size) const {
  if (range.size() == size) return;
  if (size == 0) return fill(range);
  fill({range.begin, rows[0]});
  fill({rows[size - 1] + 1, range.end});
  // The gaps are listed first, since a branch at each row would be hard to predict.
  int32_t before[kBlock + kSlack];
  int gaps = 0;
  for (int i = 0; i < size - 1; i += kIdLanes) {
    const unsigned lanes = below(ints(rows.list + i) + 1, ints(rows.list + i + 1));
    const unsigned found = lanes & first_lanes(size - 1 - i);
    compress(before + gaps, ints(Index::from(0).list + i), found);
    gaps += __builtin_popcount(found);
  }
  for (int i = 0; i < gaps; ++i) fill({rows[before[i]] + 1, rows[before[i] + 1]});
}

template <class A>
void Output<A>::finish(Index rows, int size, A* totals, const int32_t* counts) const {
  if constexpr (std::is_floating_point_v<A>) {
    if (scale_ != Scale::kNone) {
      A divisors[kBlock];
      const bool root = scale_ == Scale::kSqrtN;
#pragma omp simd
      for (int i = 0; i < size; ++i) divisors[i] = counts[i] > 1 ? counts[i] : 1;
      if (root) {
#pragma omp simd
        for (int i = 0; i < size; ++i) divisors[i] = std::sqrt(divisors[i]);
      }
      if (width_ == 1) {
#pragma omp simd
        for (int i = 0; i < size; ++i) totals[i] /= divisors[i];
      } else {
        with_width(width_, [&](auto columns) {
          for (int i = 0; i < size; ++i) {
            A* row = totals + i * columns;
            for_columns<A>(columns, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
              store<A, lanes>(row + c, load<A, lanes>(row + c) / divisors[i]);
            });
          }
        });
      }
    }
    if (scale_ == Scale::kRms) take_roots(totals, counts, size, width_);
  }
  if (totals != in_place<A>(out_, rows, width_)) deposit(out_, rows, size, width_, totals);
}

#define JSEGMENT_INSTANTIATE(A)                                       \
  template const A* fetch(const Array&, Index, int, int64_t, A*);     \
  template void deposit(const Array&, Index, int, int64_t, const A*); \
  template class Output<A>;
JSEGMENT_INSTANTIATE(float)
JSEGMENT_INSTANTIATE(double)
JSEGMENT_INSTANTIATE(int32_t)

}  // namespace jsegment
