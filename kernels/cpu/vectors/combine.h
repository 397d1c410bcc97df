// Each reduction, stated once: its identity and how it combines two values or two vectors.
#pragma once

#include <limits>

#include "call.h"
#include "cpu/vectors/simd.h"

// Integer sums and products wrap: the kernels are built with -fwrapv.
namespace jsegment {

struct Sum {
  template <class A>
  static constexpr A kIdentity = 0;
  template <class V>
  static JSEGMENT_INLINE V apply(V total, V term) {
    return total + term;
  }
};

struct Prod {
  template <class A>
  static constexpr A kIdentity = 1;
  template <class V>
  static JSEGMENT_INLINE V apply(V total, V term) {
    return total * term;
  }
};

template <bool kLargest>
struct Extreme {
  template <class A, class Limits = std::numeric_limits<A>>
  static constexpr A kIdentity =
      Limits::has_infinity ? (kLargest ? -Limits::infinity() : Limits::infinity())
                           : (kLargest ? Limits::min() : Limits::max());

  template <class A>
  static JSEGMENT_INLINE bool beats_identity(A term) {
    return kLargest ? term > kIdentity<A> : term < kIdentity<A>;
  }

  // For terms that are not NaN. A NaN in `total` stays, as no comparison with it holds.
  struct OfNumbers {
    template <class V>
    static JSEGMENT_INLINE V apply(V total, V term) {
      return with_sign(better(total, term), term);
    }
  };

  template <class V>
  static JSEGMENT_INLINE V apply(V total, V term) {
    const V best = better(total, term);
    return with_sign(term == term ? best : term, term);
  }

 private:
  template <class V>
  static JSEGMENT_INLINE V better(V total, V term) {
    return kLargest ? (term > total ? term : total) : (term < total ? term : total);
  }

  // No comparison tells 0 from -0. But a maximum is negative only if every term is, and a minimum
  // is if any term is.
  template <class V>
  static JSEGMENT_INLINE V with_sign(V best, V term) {
    if constexpr (std::is_arithmetic_v<V>) {
      return merge_signs<V, std::conditional_t<sizeof(V) == 8, int64_t, int32_t>>(best, term);
    } else {
      return merge_signs<std::decay_t<decltype(term[0])>, decltype(term < best)>(best, term);
    }
  }

  template <class A, class Bits, class V>
  static JSEGMENT_INLINE V merge_signs(V best, V term) {
    if constexpr (std::is_floating_point_v<A>) {
      using Word = std::conditional_t<sizeof(A) == 8, int64_t, int32_t>;
      constexpr Word kSign = std::numeric_limits<Word>::min();
      const Bits bits = bit_cast<Bits>(best), other = bit_cast<Bits>(term);
      return bit_cast<V>(kLargest ? bits & (other | ~kSign) : bits | (other & kSign));
    } else {
      return best;
    }
  }
};

using Max = Extreme<true>;
using Min = Extreme<false>;

template <class Combine>
constexpr bool kIsExtreme = std::is_same_v<Combine, Max> || std::is_same_v<Combine, Min>;

// Whether a reduction's own loops can apply weights.
template <class Combine, class A>
constexpr bool kWeighs = std::is_same_v<Combine, Sum> && std::is_floating_point_v<A>;

// The type that joins partial results, which keeps a float32 sum accurate at any length.
template <class A>
using Wide = std::conditional_t<std::is_floating_point_v<A>, double, A>;

// Calls body(Combine{}) for the ops that may take their terms in any order.
template <class Body>
auto with_combine(Op op, const Body& body) {
  return op == Op::kMax ? body(Max{}) : op == Op::kMin ? body(Min{}) : body(Sum{});
}

}  // namespace jsegment
