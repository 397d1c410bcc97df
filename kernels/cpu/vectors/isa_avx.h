// AVX2 with FMA and F16C, and AVX-512 on top of them.
#pragma once

#include <immintrin.h>

#include <array>
#include <cmath>

#include "cpu/vectors/portable.h"

namespace jsegment {

constexpr bool kSpecialises = true, kHasPermute = true, kFusesProducts = true;

JSEGMENT_INLINE __m128 load_block(const void* from) {
  return _mm_loadu_ps(static_cast<const float*>(from));
}

JSEGMENT_INLINE __m128i in_low_half(Vector<uint16_t, 4> bits) {
  return _mm_cvtsi64_si128(bit_cast<int64_t>(bits));
}

JSEGMENT_INLINE Vector<uint32_t, 4> zero_extend(Vector<uint16_t, 4> bits) {
  return (Vector<uint32_t, 4>)_mm_cvtepu16_epi32(in_low_half(bits));
}
JSEGMENT_INLINE Vector<uint32_t, 8> zero_extend(Vector<uint16_t, 8> bits) {
  return (Vector<uint32_t, 8>)_mm256_cvtepu16_epi32((__m128i)bits);
}
JSEGMENT_INLINE Vector<float, 4> widen_half(Vector<uint16_t, 4> bits) {
  return (Vector<float, 4>)_mm_cvtph_ps(in_low_half(bits));
}
JSEGMENT_INLINE Vector<float, 8> widen_half(Vector<uint16_t, 8> bits) {
  return (Vector<float, 8>)_mm256_cvtph_ps((__m128i)bits);
}
JSEGMENT_INLINE Vector<uint16_t, 8> narrow_to_half(Vector<float, 8> values) {
  return (Vector<uint16_t, 8>)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
JSEGMENT_INLINE Vector<double, 4> to_double(Vector<float, 4> values) {
  return (Vector<double, 4>)_mm256_cvtps_pd(values);
}

JSEGMENT_INLINE float add_product(float sum, float x, float y) { return std::fma(x, y, sum); }
JSEGMENT_INLINE double add_product(double sum, double x, double y) { return std::fma(x, y, sum); }
JSEGMENT_INLINE Vector<float, 4> add_product(Vector<float, 4> sum, Vector<float, 4> x,
                                             Vector<float, 4> y) {
  return _mm_fmadd_ps(x, y, sum);
}
JSEGMENT_INLINE Vector<double, 2> add_product(Vector<double, 2> sum, Vector<double, 2> x,
                                              Vector<double, 2> y) {
  return _mm_fmadd_pd(x, y, sum);
}
JSEGMENT_INLINE Vector<float, 8> add_product(Vector<float, 8> sum, Vector<float, 8> x,
                                             Vector<float, 8> y) {
  return _mm256_fmadd_ps(x, y, sum);
}
JSEGMENT_INLINE Vector<double, 4> add_product(Vector<double, 4> sum, Vector<double, 4> x,
                                              Vector<double, 4> y) {
  return _mm256_fmadd_pd(x, y, sum);
}

JSEGMENT_INLINE Vector<int32_t, 4> permute(Vector<int32_t, 4> values, Vector<int32_t, 4> lanes) {
  return (Vector<int32_t, 4>)_mm_permutevar_ps((__m128)values, (__m128i)lanes);
}
JSEGMENT_INLINE Vector<int32_t, 8> permute(Vector<int32_t, 8> values, Vector<int32_t, 8> lanes) {
  return (Vector<int32_t, 8>)_mm256_permutevar8x32_epi32((__m256i)values, (__m256i)lanes);
}

#ifdef __AVX512F__

constexpr int kVectorBytes = 64, kRegisters = 32;
constexpr bool kHasMasks = true;

template <class Address>
JSEGMENT_INLINE Vector<float, 16> load_blocks(const Address& address) {
  __m512 all = _mm512_broadcast_f32x4(load_block(address(0)));
  all = _mm512_insertf32x4(all, load_block(address(1)), 1);
  all = _mm512_insertf32x4(all, load_block(address(2)), 2);
  return _mm512_insertf32x4(all, load_block(address(3)), 3);
}

JSEGMENT_INLINE Vector<uint32_t, 16> zero_extend(Vector<uint8_t, 16> bytes) {
  return (Vector<uint32_t, 16>)_mm512_cvtepu8_epi32((__m128i)bytes);
}
JSEGMENT_INLINE Vector<uint32_t, 16> zero_extend(Vector<uint16_t, 16> bits) {
  return (Vector<uint32_t, 16>)_mm512_cvtepu16_epi32((__m256i)bits);
}
JSEGMENT_INLINE Vector<float, 16> widen_half(Vector<uint16_t, 16> bits) {
  return (Vector<float, 16>)_mm512_cvtph_ps((__m256i)bits);
}
JSEGMENT_INLINE Vector<uint16_t, 16> narrow_to_half(Vector<float, 16> values) {
  return (Vector<uint16_t, 16>)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
}
JSEGMENT_INLINE Vector<double, 8> to_double(Vector<float, 8> values) {
  return (Vector<double, 8>)_mm512_cvtps_pd(values);
}

JSEGMENT_INLINE Vector<float, 16> add_product(Vector<float, 16> sum, Vector<float, 16> x,
                                              Vector<float, 16> y) {
  return _mm512_fmadd_ps(x, y, sum);
}
JSEGMENT_INLINE Vector<double, 8> add_product(Vector<double, 8> sum, Vector<double, 8> x,
                                              Vector<double, 8> y) {
  return _mm512_fmadd_pd(x, y, sum);
}

JSEGMENT_INLINE unsigned below(Vector<int32_t, 16> a, Vector<int32_t, 16> b) {
  return _mm512_cmplt_epi32_mask((__m512i)a, (__m512i)b);
}
JSEGMENT_INLINE unsigned below(Vector<uint32_t, 16> a, Vector<uint32_t, 16> b) {
  return _mm512_cmplt_epu32_mask((__m512i)a, (__m512i)b);
}
JSEGMENT_INLINE void compress(int32_t* to, Vector<int32_t, 16> values, unsigned mask) {
  _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(mask, (__m512i)values));
}
JSEGMENT_INLINE Vector<int32_t, 16> permute(Vector<int32_t, 16> values, Vector<int32_t, 16> lanes) {
  return (Vector<int32_t, 16>)_mm512_permutexvar_epi32((__m512i)lanes, (__m512i)values);
}

template <>
JSEGMENT_INLINE Vector<float, 4> load_masked<4>(const float* from, uint8_t mask) {
  return _mm_maskz_loadu_ps(mask, from);
}
template <>
JSEGMENT_INLINE void store_masked<4>(float* to, uint8_t mask, Vector<float, 4> value) {
  _mm_mask_storeu_ps(to, mask, value);
}
template <>
JSEGMENT_INLINE Vector<float, 8> load_masked<8>(const float* from, uint8_t mask) {
  return _mm256_maskz_loadu_ps(mask, from);
}
template <>
JSEGMENT_INLINE void store_masked<8>(float* to, uint8_t mask, Vector<float, 8> value) {
  _mm256_mask_storeu_ps(to, mask, value);
}

#else

constexpr int kVectorBytes = 32, kRegisters = 16;
constexpr bool kHasMasks = false;

template <class Address>
JSEGMENT_INLINE Vector<float, 8> load_blocks(const Address& address) {
  return _mm256_set_m128(load_block(address(1)), load_block(address(0)));
}

JSEGMENT_INLINE Vector<uint32_t, 16> zero_extend(Vector<uint8_t, 16> bytes) {
  const __m128i low = (__m128i)bytes, high = _mm_unpackhi_epi64(low, low);
  const __m256i halves[] = {_mm256_cvtepu8_epi32(low), _mm256_cvtepu8_epi32(high)};
  Vector<uint32_t, 16> wide;
  std::memcpy(&wide, halves, sizeof wide);
  return wide;
}

JSEGMENT_INLINE unsigned below(Vector<int32_t, 8> a, Vector<int32_t, 8> b) {
  return _mm256_movemask_ps((__m256)(a < b));
}
JSEGMENT_INLINE unsigned below(Vector<uint32_t, 8> a, Vector<uint32_t, 8> b) {
  return _mm256_movemask_ps((__m256)(a < b));
}

JSEGMENT_INLINE void compress(int32_t* to, Vector<int32_t, 8> values, unsigned mask) {
  static constexpr auto kPicks = [] {
    std::array<uint64_t, 256> picks{};  // A byte for each picked lane.
    for (int bits = 0; bits < 256; ++bits) {
      for (int lane = 7; lane >= 0; --lane) {
        if (bits >> lane & 1) picks[bits] = picks[bits] << 8 | lane;
      }
    }
    return picks;
  }();
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)&kPicks[mask]));
  _mm256_storeu_si256((__m256i*)to, _mm256_permutevar8x32_epi32((__m256i)values, lanes));
}

#endif

JSEGMENT_INLINE void pin(Vector<float, kVectorBytes / sizeof(float)>& vector) {
  asm("" : "+v"(vector));
}

}  // namespace jsegment
