// An exponential that vectorises, within about one unit in the last place.
#pragma once

#include <limits>

#include "cpu/vectors/simd.h"

namespace jsegment {

template <class A>
JSEGMENT_INLINE A multiply_add(A a, A b, A c) {
  return add_product(c, a, b);
}

// kCount terms of the Taylor series of exp, from that of degree kDegree on, divided by x^kDegree.
// `powers` holds x, x², x⁴ and so on. Halving the series keeps the chain of operations short.
template <int kDegree, int kCount, class A>
JSEGMENT_INLINE A exp_series(const A* powers) {
  if constexpr (kCount == 1) {
    constexpr A kCoefficient = [] {
      double coefficient = 1;
      for (int i = 2; i <= kDegree; ++i) coefficient /= i;
      return coefficient;
    }();
    return kCoefficient;
  } else {
    constexpr int kLevel = 31 - __builtin_clz(kCount - 1), kLow = 1 << kLevel;
    return multiply_add(exp_series<kDegree + kLow, kCount - kLow>(powers), powers[kLevel],
                        exp_series<kDegree, kLow>(powers));
  }
}

// exp(x) = 2^k exp(r), where k is the whole number nearest to x / ln 2 and so |r| <= ln 2 / 2.
// x is at most 0, or NaN. A subnormal result may be 0.
template <class A>
JSEGMENT_INLINE A exponential(A x) {
  constexpr bool kSingle = std::is_same_v<A, float>;
  using Bits = std::conditional_t<kSingle, uint32_t, uint64_t>;
  constexpr int kFraction = std::numeric_limits<A>::digits - 1;
  constexpr int kBias = std::numeric_limits<A>::max_exponent - 1;
  constexpr A kLowest = kSingle ? -88 : -709;  // Here k is -kBias, and the bits of 2^k are all 0.
  constexpr A kRounder = A(3) * A(Bits{1} << (kFraction - 1)) + kBias;
  // ln 2 in two parts, the first so short that k times it is exact.
  constexpr A kLn2High = kSingle ? 0x1.62ep-1 : 0x1.62e42fep-1;
  constexpr A kLn2Low = kSingle ? 0x1.0bfbe8e7bcd5ep-15 : 0x1.f473de6af278fp-30;

  x = x < kLowest ? kLowest : x;
  // The low bits of this hold k + kBias.
  const A shifted = multiply_add(x, A(1.4426950408889634), kRounder);
  const A k = shifted - kRounder;
  const A r = multiply_add(k, -kLn2Low, multiply_add(k, -kLn2High, x));
  const Bits power = __builtin_bit_cast(Bits, shifted) << kFraction;
  const A square = r * r, fourth = square * square;
  const A powers[] = {r, square, fourth, fourth * fourth};
  // The leading 1 comes last, so that only one rounding is of its size.
  return multiply_add(exp_series<1, kSingle ? 7 : 13>(powers), r, A(1)) *
         __builtin_bit_cast(A, power);
}

}  // namespace jsegment
