// NEON, which every 64-bit Arm processor has.
#pragma once

#include <arm_neon.h>

#include <array>
#include <cmath>

#include "cpu/vectors/portable.h"

namespace jsegment {

constexpr int kVectorBytes = 16, kRegisters = 32;
constexpr bool kSpecialises = true, kHasMasks = false, kHasPermute = true, kFusesProducts = true;

template <class Address>
JSEGMENT_INLINE Vector<float, 4> load_blocks(const Address& address) {
  Vector<float, 4> block;
  std::memcpy(&block, address(0), sizeof block);
  return block;
}

JSEGMENT_INLINE Vector<uint32_t, 4> zero_extend(Vector<uint16_t, 4> bits) {
  return (Vector<uint32_t, 4>)vmovl_u16((uint16x4_t)bits);
}
JSEGMENT_INLINE Vector<float, 4> widen_half(Vector<uint16_t, 4> bits) {
  return (Vector<float, 4>)vcvt_f32_f16((float16x4_t)bits);
}
JSEGMENT_INLINE Vector<uint16_t, 4> narrow_to_half(Vector<float, 4> values) {
  return (Vector<uint16_t, 4>)vcvt_f16_f32((float32x4_t)values);
}
JSEGMENT_INLINE Vector<double, 2> to_double(Vector<float, 2> values) {
  return (Vector<double, 2>)vcvt_f64_f32((float32x2_t)values);
}

JSEGMENT_INLINE float add_product(float sum, float x, float y) { return std::fma(x, y, sum); }
JSEGMENT_INLINE double add_product(double sum, double x, double y) { return std::fma(x, y, sum); }
JSEGMENT_INLINE Vector<float, 4> add_product(Vector<float, 4> sum, Vector<float, 4> x,
                                             Vector<float, 4> y) {
  return (Vector<float, 4>)vfmaq_f32((float32x4_t)sum, (float32x4_t)x, (float32x4_t)y);
}
JSEGMENT_INLINE Vector<double, 2> add_product(Vector<double, 2> sum, Vector<double, 2> x,
                                              Vector<double, 2> y) {
  return (Vector<double, 2>)vfmaq_f64((float64x2_t)sum, (float64x2_t)x, (float64x2_t)y);
}

JSEGMENT_INLINE unsigned below(Vector<int32_t, 4> a, Vector<int32_t, 4> b) {
  return vaddvq_s32((int32x4_t)((a < b) & Vector<int32_t, 4>{1, 2, 4, 8}));
}
JSEGMENT_INLINE unsigned below(Vector<uint32_t, 4> a, Vector<uint32_t, 4> b) {
  return vaddvq_s32((int32x4_t)((a < b) & Vector<int32_t, 4>{1, 2, 4, 8}));
}

// A table lookup picks bytes, so each lane's number becomes those of its four.
JSEGMENT_INLINE Vector<int32_t, 4> permute(Vector<int32_t, 4> values, Vector<int32_t, 4> lanes) {
  return (Vector<int32_t, 4>)vqtbl1q_u8((uint8x16_t)values,
                                        (uint8x16_t)(lanes * 0x04040404 + 0x03020100));
}

JSEGMENT_INLINE void compress(int32_t* to, Vector<int32_t, 4> values, unsigned mask) {
  static constexpr auto kPicks = [] {
    std::array<std::array<int32_t, 4>, 16> picks{};
    for (int bits = 0; bits < 16; ++bits) {
      for (int lane = 0, picked = 0; lane < 4; ++lane) {
        if (bits >> lane & 1) picks[bits][picked++] = lane;
      }
    }
    return picks;
  }();
  vst1q_s32(to, (int32x4_t)permute(values, bit_cast<Vector<int32_t, 4>>(kPicks[mask])));
}

JSEGMENT_INLINE void pin(Vector<float, 4>& vector) { asm("" : "+w"(vector)); }

}  // namespace jsegment
