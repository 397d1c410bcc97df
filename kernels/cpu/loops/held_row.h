// Dot products with the row that the edges of a run share, which stays in registers. A loop that
// loads half as much gets further ahead of the rows that it waits for.
#pragma once

#include <algorithm>

#include "cpu/edges/reader.h"
#include "cpu/vectors/folds.h"

namespace jsegment {

using Floats = Vector<float, kLanes<float>>;

// Vectors whose lanes are yet to be added. To do that at the end of each run would take a branch
// that cannot be predicted.
class Products {
 public:
  // The vectors that fit at the place which `begin` or `fold_many` gives.
  static constexpr int kRoom = kPiece * kUnrolledVectors;

  explicit Products(float* to) : to_(to) {}

  Floats* begin() { return vectors_; }

  // Takes the place past the last vector, and gives that of the next.
  JSEGMENT_INLINE Floats* fold_many(Floats* end) {
    return end - vectors_ < kBatch ? end : fold_whole(end);
  }

  void fold_all(Floats* end) {
    end = fold_whole(end);
    std::fill_n(end, N, Floats{});
    const Floats sums = fold_together<N, N>(vectors_);
    std::memcpy(to_, &sums, (end - vectors_) * sizeof *to_);
  }

 private:
  static constexpr int N = kLanes<float>, kBatch = 64;

  __attribute__((noinline)) Floats* fold_whole(Floats* end) {
    Floats* next = vectors_;
    float* to = to_;
    for (; next + N <= end; next += N, to += N) store<float, N>(to, fold_together<N, N>(next));
    to_ = to;
    if (next != vectors_) unrolled<N>([&](int k) JSEGMENT_LAMBDA { vectors_[k] = next[k]; });
    return vectors_ + (end - next);
  }

  Floats vectors_[kBatch + kRoom + N];
  float* to_;
};

// Whether there is a HeldRow for any number of such heads. Only a lone one may end within a vector.
inline bool can_hold(int64_t width, int64_t head_width) {
  constexpr int N = kLanes<float>;
  return kSpecialises && head_width >= N && (head_width == width || head_width % N == 0);
}

// H heads of K vectors each. Each leaves a register for its total. Those that do not
// fit are read again for each edge.
template <int H, int K>
class HeldRow {
 public:
  static constexpr int N = kLanes<float>, kHeads = H, kVectors = H * K;
  static constexpr int kLongestPiece = std::min(kLap / 2, Products::kRoom / H);  // In edges.

  JSEGMENT_INLINE explicit HeldRow(int64_t width)
      : last_(kOverlaps ? width - N : (kVectors - 1) * N),
        fresh_(load<int32_t, N>(Index::from(0).list) >= static_cast<int32_t>(K * N - width)) {}

  // Where a vector starts. The last is moved back so as to end with the row.
  JSEGMENT_INLINE int64_t column(int k) const { return k == kVectors - 1 ? last_ : k * N; }

  JSEGMENT_INLINE void hold(const float* row) {
    row_ = row;
    unrolled<kHeld>([&](int k) JSEGMENT_LAMBDA { held_[k] = load<float, N>(row + column(k)); });
  }

  // Gives each head a vector whose lanes add up to its dot product with `row`, and calls
  // visit(k, vector) for each of that row's.
  template <class Visit>
  JSEGMENT_INLINE void multiply(const float* row, Floats* products, const Visit& visit) const {
    const auto read = [&](int k) JSEGMENT_LAMBDA {
      Floats vector = load<float, N>(row + column(k));
      pin(vector);
      visit(k, vector);
      return vector;
    };
    unrolled<H>([&](int head) JSEGMENT_LAMBDA {
      const int first = head * K, last = first + K - 1;
      Floats sum = read(last) * own(last);
      if constexpr (kOverlaps) sum = fresh_ ? sum : 0;
      unrolled<K - 1>(
          [&](int k) JSEGMENT_LAMBDA { sum = add_product(sum, read(first + k), own(first + k)); });
      products[head] = sum;
    });
  }

 private:
  static constexpr bool kOverlaps = H == 1 && K > 1;
  static constexpr int kHeld = std::clamp(kRegisters - 4 - kVectors, 0, kVectors);

  JSEGMENT_INLINE Floats own(int k) const {
    return k < kHeld ? held_[k] : load<float, N>(row_ + column(k));
  }

  const int64_t last_;
  const Vector<int32_t, N> fresh_;  // The last vector's lanes that no other has.
  const float* row_;
  Floats held_[kVectors];
};

constexpr int kLoneVectors = 3 * kUnrolledVectors / 2;

// Calls body(HeldRow) for a lone head of up to kLoneVectors vectors, or for several that have up to
// kUnrolledVectors in all.
template <class Body>
JSEGMENT_INLINE void with_held_row(int64_t width, int64_t head_width, const Body& body) {
  constexpr int N = kLanes<float>;
  if constexpr (kSpecialises) {
    with_count<kUnrolledVectors>(width / head_width, [&](auto heads) {
      constexpr int H = heads;
      with_count<H == 1 ? kLoneVectors : kUnrolledVectors / H>(
          (head_width + N - 1) / N, [&](auto vectors) { body(HeldRow<H, vectors>(width)); });
    });
  }
}

}  // namespace jsegment
