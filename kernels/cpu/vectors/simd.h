// Loads and stores that convert between stored and accumulated types, and loops over columns.
#pragma once

#include "cpu/tuning.h"
#include "cpu/vectors/unroll.h"

// Only these three files know the instruction set.
#if defined(__AVX2__)
#include "cpu/vectors/isa_avx.h"
#elif defined(__aarch64__)
#include "cpu/vectors/isa_neon.h"
#else
#include "cpu/vectors/isa_baseline.h"
#endif

namespace jsegment {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class T>
constexpr bool kIsHalf = std::is_enum_v<T>;
template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);

// Fewer than 16 bytes are held in the low lanes of a 16-byte register.
template <class A, int N>
constexpr int kHeld = N * sizeof(A) < 16 ? 16 / sizeof(A) : N;
template <class A, int N>
using Register = Vector<A, kHeld<A, N>>;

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

template <class H>
JSEGMENT_INLINE auto to_float(BFloat16, H bits) {
  return (Like<float, H>)(zero_extend(bits) << 16);
}

template <class H>
JSEGMENT_INLINE auto to_float(Float16, H bits) {
  return widen_half(bits);
}

// Both narrowings round to nearest, ties to even.
template <class F>
JSEGMENT_INLINE auto from_float(BFloat16, F value) {
  const auto bits = (Like<uint32_t, F>)value;
  const auto rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector(rounded >> 16, Like<uint16_t, F>);
}

template <class F>
JSEGMENT_INLINE auto from_float(Float16, F value) {
  return narrow_to_half(value);
}

template <class A, class E, int M>
JSEGMENT_INLINE Vector<A, M> convert(Vector<E, M> value) {
  if constexpr (std::is_same_v<E, float> && std::is_same_v<A, double>) return to_double(value);
  return __builtin_convertvector(value, Vector<A, M>);
}

template <class A, int N, class T>
JSEGMENT_INLINE Register<A, N> load(const T* from) {
  constexpr int M = kHeld<A, N>;
  if constexpr (kIsHalf<T>) {
    return convert<A, float, M>(to_float(T{}, load_bits<uint16_t, N, M>(from)));
  } else {
    return convert<A, T, M>(load_bits<T, N, M>(from));
  }
}

template <class A, int N, class T>
JSEGMENT_INLINE void store(T* to, Register<A, N> value) {
  constexpr int M = kHeld<A, N>;
  if constexpr (kIsHalf<T>) {
    const auto bits = from_float(T{}, convert<float, A, M>(value));
    std::memcpy(to, &bits, N * sizeof(T));
  } else {
    const auto bits = convert<T, A, M>(value);
    std::memcpy(to, &bits, N * sizeof(T));
  }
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
