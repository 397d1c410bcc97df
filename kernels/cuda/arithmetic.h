// The types that the device computes in, and each reduction: its identity and how it combines.
#pragma once

#include "cuda/target.h"

namespace jsegment::cuda {

template <Type>
struct Number {
  using Plain = float;
  using Wide = double;
};
template <>
struct Number<Type::kF64> {
  using Plain = double;
  using Wide = double;
};
template <>
struct Number<Type::kS32> {
  using Plain = int32_t;
  using Wide = int32_t;
};

using Total = Number<kTotalType>::Plain;
using Probe = Number<kProbeType>::Plain;
// Joins the totals of steps, which keeps a float32 sum accurate at any length.
using Wide = Number<kTotalType>::Wide;

constexpr int32_t kLargestInt = 0x7fffffff;

template <class To, class From>
JSEGMENT_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Integer sums and products wrap.
template <class T>
JSEGMENT_DEVICE T plus(T a, T b) {
  return a + b;
}
JSEGMENT_DEVICE int32_t plus(int32_t a, int32_t b) { return uint32_t(a) + uint32_t(b); }

template <class T>
JSEGMENT_DEVICE T times(T a, T b) {
  return a * b;
}
JSEGMENT_DEVICE int32_t times(int32_t a, int32_t b) { return uint32_t(a) * uint32_t(b); }

// No comparison tells 0 from -0.
JSEGMENT_DEVICE bool has_sign_bit(float x) { return bit_cast<int32_t>(x) < 0; }
JSEGMENT_DEVICE bool has_sign_bit(double x) { return bit_cast<int64_t>(x) < 0; }
template <class Integer>
JSEGMENT_DEVICE bool has_sign_bit(Integer x) {
  return int64_t(x) < 0;
}

template <class T>
JSEGMENT_DEVICE T larger(T a, T b) {
  return (a > b) | (a != a) | ((a == b) & has_sign_bit(b)) ? a : b;
}

template <class T>
JSEGMENT_DEVICE T smaller(T a, T b) {
  return (a < b) | (a != a) | ((a == b) & has_sign_bit(a)) ? a : b;
}

JSEGMENT_DEVICE float exponential(float x) { return expf(x); }
JSEGMENT_DEVICE double exponential(double x) { return exp(x); }
JSEGMENT_DEVICE int32_t exponential(int32_t x) { return expf(x); }

JSEGMENT_DEVICE float root(float x) { return sqrtf(x); }
JSEGMENT_DEVICE double root(double x) { return sqrt(x); }
JSEGMENT_DEVICE int32_t root(int32_t x) { return sqrtf(x); }

template <class T>
JSEGMENT_DEVICE T identity() {
  if (!config().extreme()) return config().op == Op::kProd;
  const bool lowest = config().op == Op::kMax;
  if (kTotalType == Type::kS32) return lowest ? -kLargestInt - 1 : kLargestInt;
  return bit_cast<float>(lowest ? 0xff800000u : 0x7f800000u);
}

template <class T>
JSEGMENT_DEVICE T combine(T a, T b) {
  switch (config().op) {
    case Op::kProd: return times(a, b);
    case Op::kMax: return larger(a, b);
    case Op::kMin: return smaller(a, b);
    default: return plus(a, b);
  }
}

}  // namespace jsegment::cuda
