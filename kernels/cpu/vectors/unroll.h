// Turns counts and widths into constants, so that loops unroll and arrays stay in registers.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __OPTIMIZE__
#define JSEGMENT_INLINE inline __attribute__((always_inline))
#define JSEGMENT_LAMBDA __attribute__((always_inline))
#else  // A sanitizer would instrument every inlined copy, which takes many minutes.
#define JSEGMENT_INLINE inline
#define JSEGMENT_LAMBDA
#endif

namespace jsegment {

template <int N>
using Int = std::integral_constant<int, N>;

template <class Body, int... k>
JSEGMENT_INLINE void for_sequence([[maybe_unused]] const Body& body,
                                  std::integer_sequence<int, k...>) {
  (body(k), ...);
}

// Calls body(0) ... body(K - 1) with no loop, so that arrays of K vectors stay in registers. A
// recursion would take longer to compile.
template <int K, class Body>
JSEGMENT_INLINE void unrolled(const Body& body) {
  for_sequence(body, std::make_integer_sequence<int, K>{});
}

// The same for a count that may be known only at run time.
template <class Count, class Body>
JSEGMENT_INLINE void repeat(Count count, const Body& body) {
  if constexpr (std::is_integral_v<Count>) {
    for (Count k = 0; k < count; ++k) body(k);
  } else {
    unrolled<Count::value>(body);
  }
}

// Calls body(Int<count>), for a count from 1 to kMost.
template <int kMost, class Body>
JSEGMENT_INLINE void with_count(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(Int<kMost>{});
}

// Calls body(width), with a compile-time constant where the loop over columns would cost more than
// the work in it.
template <class Body>
JSEGMENT_INLINE void with_width(int64_t width, const Body& body) {
  switch (width) {
    case 1: return body(Int<1>{});
    case 2: return body(Int<2>{});
    case 3: return body(Int<3>{});
    case 4: return body(Int<4>{});
    case 8: return body(Int<8>{});
    default: return body(width);
  }
}

// Calls body(bytes), with a constant for the usual sizes of an id or of an edge's weights.
template <class Body>
JSEGMENT_INLINE void with_bytes(int64_t bytes, const Body& body) {
  switch (bytes) {
    case 2: return body(Int<2>{});
    case 4: return body(Int<4>{});
    case 8: return body(Int<8>{});
    case 12: return body(Int<12>{});
    case 16: return body(Int<16>{});
    case 32: return body(Int<32>{});
    default: return body(bytes);
  }
}

}  // namespace jsegment
