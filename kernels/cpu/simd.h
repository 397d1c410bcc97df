// Portable vectors, and loads and stores that convert between stored and accumulated types.
// Intrinsics appear only where the compiler's own choice is much slower.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/tuning.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#ifdef __OPTIMIZE__
#define JSEGMENT_INLINE inline __attribute__((always_inline))
#define JSEGMENT_LAMBDA __attribute__((always_inline))
#else  // A sanitizer would instrument every inlined copy, which takes many minutes.
#define JSEGMENT_INLINE inline
#define JSEGMENT_LAMBDA
#endif

namespace jsegment {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class T>
constexpr bool kIsHalf = std::is_enum_v<T>;
template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);
template <int N>
using Int = std::integral_constant<int, N>;

template <class E, int N>
struct VectorOf {
  typedef E type __attribute__((vector_size(N * sizeof(E))));
};
template <class E, int N>
using Vector = typename VectorOf<E, N>::type;

// Fewer than 16 bytes are held in the low lanes of a 16-byte register.
template <class A, int N>
constexpr int kHeld = N * sizeof(A) < 16 ? 16 / sizeof(A) : N;
template <class A, int N>
using Register = Vector<A, kHeld<A, N>>;

template <class To, class From>
JSEGMENT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class E>
JSEGMENT_INLINE V splat(E value) {
  return value - V{};  // Unlike adding zero, this keeps the sign of -0.
}

// Loads N elements into the first of M lanes.
template <class E, int N, int M>
JSEGMENT_INLINE Vector<E, M> load_bits(const void* from) {
  constexpr int kBytes = N * sizeof(E);
  if constexpr (N == M) {
    Vector<E, M> vector;
    std::memcpy(&vector, from, kBytes);
    return vector;
  } else {
    using Word = std::conditional_t<kBytes == 8, uint64_t,
                                    std::conditional_t<kBytes == 4, uint32_t, uint16_t>>;
    Word word;
    std::memcpy(&word, from, kBytes);
    return bit_cast<Vector<E, M>>(Vector<Word, M / N>{word});
  }
}

#if defined(__AVX2__) || defined(__F16C__)
JSEGMENT_INLINE __m128i in_low_half(Vector<uint16_t, 4> bits) {
  return _mm_cvtsi64_si128(bit_cast<int64_t>(bits));
}
#endif

template <int M>
JSEGMENT_INLINE Vector<uint32_t, M> zero_extend(Vector<uint16_t, M> bits) {
#ifdef __AVX512F__
  if constexpr (M == 16) return (Vector<uint32_t, M>)_mm512_cvtepu16_epi32((__m256i)bits);
#endif
#ifdef __AVX2__
  if constexpr (M == 8) return (Vector<uint32_t, M>)_mm256_cvtepu16_epi32((__m128i)bits);
  if constexpr (M == 4) return (Vector<uint32_t, M>)_mm_cvtepu16_epi32(in_low_half(bits));
#endif
  return __builtin_convertvector(bits, Vector<uint32_t, M>);
}

template <int M>
JSEGMENT_INLINE Vector<float, M> to_float(BFloat16, Vector<uint16_t, M> bits) {
  return (Vector<float, M>)(zero_extend<M>(bits) << 16);
}

template <int M>
JSEGMENT_INLINE Vector<float, M> to_float(Float16, Vector<uint16_t, M> bits) {
  using F = Vector<float, M>;
  using U = Vector<uint32_t, M>;
#ifdef __AVX512F__
  if constexpr (M == 16) return (F)_mm512_cvtph_ps((__m256i)bits);
#endif
#ifdef __F16C__
  if constexpr (M == 8) return (F)_mm256_cvtph_ps((__m128i)bits);
  if constexpr (M == 4) return (F)_mm_cvtph_ps(in_low_half(bits));
#endif
  const U wide = zero_extend<M>(bits);
  const U size = wide & 0x7fff;
  const U normal = (size << 13) + (size >= 0x7c00 ? splat<U>(224u << 23) : splat<U>(112u << 23));
  // Through an integer, because XLA's threads read subnormal floats as zero.
  const F subnormal = __builtin_convertvector((Vector<int32_t, M>)size, F) * 0x1p-24f;
  return (F)((size < 0x400 ? (U)subnormal : normal) | (wide & 0x8000) << 16);
}

// Both narrowings round to nearest, ties to even.
template <int M>
JSEGMENT_INLINE Vector<uint16_t, M> from_float(BFloat16, Vector<float, M> value) {
  using U = Vector<uint32_t, M>;
  const U bits = (U)value;
  const U rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector(rounded >> 16, Vector<uint16_t, M>);
}

template <int M>
JSEGMENT_INLINE Vector<uint16_t, M> from_float(Float16, Vector<float, M> value) {
  using F = Vector<float, M>;
  using U = Vector<uint32_t, M>;
  using H = Vector<uint16_t, M>;
#ifdef __AVX512F__
  if constexpr (M == 16) return (H)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
#endif
#ifdef __F16C__
  if constexpr (M == 8) return (H)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT);
#endif
  const U size = (U)value & 0x7fffffff;
  const U normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Floats from 0.5 up are 2^-24 apart, as are float16's subnormals: the addition rounds.
  const U subnormal = (U)((F)size + 0.5f) & 0x7ff;
  const U beyond = size > 0x7f800000 ? splat<U>(0x7e00u) : splat<U>(0x7c00u);
  const U result = size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(result | ((U)value >> 16 & 0x8000), H);
}

template <class A, class E, int M>
JSEGMENT_INLINE Vector<A, M> convert(Vector<E, M> value) {
  if constexpr (std::is_same_v<E, float> && std::is_same_v<A, double>) {
#ifdef __AVX512F__
    if constexpr (M == 8) return (Vector<A, M>)_mm512_cvtps_pd((__m256)value);
#endif
#ifdef __AVX2__
    if constexpr (M == 4) return (Vector<A, M>)_mm256_cvtps_pd((__m128)value);
#endif
  }
  return __builtin_convertvector(value, Vector<A, M>);
}

template <class A, int N, class T>
JSEGMENT_INLINE Register<A, N> load(const T* from) {
  constexpr int M = kHeld<A, N>;
  if constexpr (kIsHalf<T>) {
    return convert<A, float, M>(to_float<M>(T{}, load_bits<uint16_t, N, M>(from)));
  } else {
    return convert<A, T, M>(load_bits<T, N, M>(from));
  }
}

template <class A, int N, class T>
JSEGMENT_INLINE void store(T* to, Register<A, N> value) {
  constexpr int M = kHeld<A, N>;
  if constexpr (kIsHalf<T>) {
    const auto bits = from_float<M>(T{}, convert<float, A, M>(value));
    std::memcpy(to, &bits, N * sizeof(T));
  } else {
    const auto bits = convert<T, A, M>(value);
    std::memcpy(to, &bits, N * sizeof(T));
  }
}

#ifdef __AVX512F__
constexpr bool kHasMasks = true;
// Only the lanes of the mask, of 4 or 8, touch memory. The others are read as 0.
template <int N>
JSEGMENT_INLINE Vector<float, N> load_masked(const float* from, uint8_t mask) {
  if constexpr (N == 4) return _mm_maskz_loadu_ps(mask, from);
  if constexpr (N == 8) return _mm256_maskz_loadu_ps(mask, from);
}
template <int N>
JSEGMENT_INLINE void store_masked(float* to, uint8_t mask, Vector<float, N> value) {
  if constexpr (N == 4) _mm_mask_storeu_ps(to, mask, value);
  if constexpr (N == 8) _mm256_mask_storeu_ps(to, mask, value);
}
#else
constexpr bool kHasMasks = false;
template <int N>
Vector<float, N> load_masked(const float* from, uint8_t mask);
template <int N>
void store_masked(float* to, uint8_t mask, Vector<float, N> value);
#endif

// Whether a row that K whole vectors of floats cover may end with half of one, and whether one of
// this width does.
template <int K>
constexpr bool kMayHalve = K > 1 && K <= kHalvedVectors;
template <int K>
JSEGMENT_INLINE bool ends_in_half(int64_t width) {
  return width <= K * kLanes<float> - kLanes<float> / 2;
}

// A vector of a row. If that is kHalved, its `last` has only the lower lanes, and reads 0 in the
// rest.
template <bool kHalved, class A, int N, class T>
JSEGMENT_INLINE Register<A, N> load_of_row(const T* from, [[maybe_unused]] bool last) {
#ifdef __AVX512F__
  if constexpr (kHalved) {
    if (last) return _mm512_zextps256_ps512(_mm256_loadu_ps(from));
  }
#else
  static_assert(!kHalved);
#endif
  return load<A, N>(from);
}

template <bool kHalved, class A, int N>
JSEGMENT_INLINE void store_of_row(A* to, bool last, Register<A, N> value) {
  if (kHalved && last) {
    std::memcpy(to, &value, sizeof value / 2);
  } else {
    store<A, N>(to, value);
  }
}

// sum + x * y, rounded once where the processor can. The build forbids contraction, so this is for
// loops that every element of a result meets alike.
template <class V>
JSEGMENT_INLINE V add_product(V sum, V x, V y) {
#ifdef __FMA__
  using A = std::decay_t<decltype(x[0])>;
  constexpr bool kSingle = std::is_same_v<A, float>, kDouble = std::is_same_v<A, double>;
  if constexpr (kSingle && sizeof(V) == 16) return _mm_fmadd_ps(x, y, sum);
  if constexpr (kDouble && sizeof(V) == 16) return _mm_fmadd_pd(x, y, sum);
  if constexpr (kSingle && sizeof(V) == 32) return _mm256_fmadd_ps(x, y, sum);
  if constexpr (kDouble && sizeof(V) == 32) return _mm256_fmadd_pd(x, y, sum);
#ifdef __AVX512F__
  if constexpr (kSingle && sizeof(V) == 64) return _mm512_fmadd_ps(x, y, sum);
  if constexpr (kDouble && sizeof(V) == 64) return _mm512_fmadd_pd(x, y, sum);
#endif
#endif
  return sum + x * y;
}

// Those of 2N elements whose position is odd, or else even.
template <int N>
JSEGMENT_INLINE Vector<float, N> load_alternate(const BFloat16* from, bool odd) {
  const auto pairs = load_bits<uint32_t, N, N>(from);
  const bool upper = odd == (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  return (Vector<float, N>)(upper ? pairs & 0xffff0000 : pairs << 16);
}

// Picks lanes from the two vectors, laid end to end.
template <size_t... kLane, class V>
JSEGMENT_INLINE V shuffle(V a, V b) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kLane...});
#endif
}

template <class V, size_t... kLane>
JSEGMENT_INLINE V interleave(V even, V odd, bool second, std::index_sequence<kLane...>) {
  constexpr size_t N = sizeof...(kLane);
  return second ? shuffle<((N + kLane) / 2 + kLane % 2 * N)...>(even, odd)
                : shuffle<(kLane / 2 + kLane % 2 * N)...>(even, odd);
}

// The first or the second half of even[0], odd[0], even[1], odd[1] and so on.
template <int N, class V>
JSEGMENT_INLINE V interleave(V even, V odd, bool second) {
  return interleave(even, odd, second, std::make_index_sequence<N>{});
}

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

// Calls body(Int<lanes>, Int<vectors>) for the widest vectors that a row fills, and the fewest of
// them that cover it. The row has at least kFewestLanes columns, and at most kMost whole vectors.
template <class A, int kFewestLanes, int kMost, int N = kLanes<A>, class Body>
JSEGMENT_INLINE void with_vectors(int64_t width, const Body& body) {
  if constexpr (N > kFewestLanes) {
    if (width < N) return with_vectors<A, kFewestLanes, kMost, N / 2>(width, body);
  }
  constexpr int kCount = N == kLanes<A> ? kMost : N > 1 ? 2 : 1;
  with_count<kCount>((width + N - 1) / N, [&](auto vectors) { body(Int<N>{}, vectors); });
}

template <int N, class Body>
JSEGMENT_INLINE void for_remainder(int64_t width, int64_t column, const Body& body) {
  if constexpr (N > 0) {
    if (width & N) body(Int<N>{}, column);
    for_remainder<N / 2>(width, column + (width & N), body);
  }
}

// Covers [0, width) exactly, by calls body(Int<lanes>, column) with the widest vectors that fit.
template <class A, class Body>
JSEGMENT_INLINE void for_columns(int64_t width, const Body& body) {
  int64_t column = 0;
  for (; column + kLanes<A> <= width; column += kLanes<A>) body(Int<kLanes<A>>{}, column);
  if (column < width) for_remainder<kLanes<A> / 2>(width, column, body);
}

template <class A, class T>
JSEGMENT_INLINE void set(T* to, A value, int64_t size) {
  for_columns<A>(size, [&](auto lanes, int64_t i) JSEGMENT_LAMBDA {
    store<A, lanes>(to + i, splat<Register<A, lanes>>(value));
  });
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

// Folds the lanes of a vector into one with Combine::apply.
template <class Combine, class A, int N>
JSEGMENT_INLINE A fold_lanes(Vector<A, N> value) {
  if constexpr (N * sizeof(A) > 16) {
    Vector<A, N / 2> halves[2];
    std::memcpy(halves, &value, sizeof value);
    return fold_lanes<Combine, A, N / 2>(Combine::apply(halves[0], halves[1]));
  } else if constexpr (N == 4) {
    value = Combine::apply(value, Vector<A, 4>{value[2], value[3], value[0], value[1]});
    return Combine::apply(value, Vector<A, 4>{value[1], value[0], value[3], value[2]})[0];
  } else {
    return Combine::apply(value, Vector<A, 2>{value[1], value[0]})[0];
  }
}

}  // namespace jsegment
