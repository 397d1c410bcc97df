// Any processor with vectors of 16 bytes. On x86 it serves only those without AVX2.
#pragma once

#include "cpu/vectors/portable.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace jsegment {

constexpr int kVectorBytes = 16, kRegisters = 16;
constexpr bool kSpecialises = false, kHasMasks = false, kHasPermute = false, kFusesProducts = false;

template <class Address>
JSEGMENT_INLINE Vector<float, 4> load_blocks(const Address& address) {
  Vector<float, 4> block;
  std::memcpy(&block, address(0), sizeof block);
  return block;
}

#ifdef __SSE2__
JSEGMENT_INLINE unsigned below(Vector<int32_t, 4> a, Vector<int32_t, 4> b) {
  return _mm_movemask_ps((__m128)(a < b));
}
JSEGMENT_INLINE unsigned below(Vector<uint32_t, 4> a, Vector<uint32_t, 4> b) {
  return _mm_movemask_ps((__m128)(a < b));
}
#endif

}  // namespace jsegment
