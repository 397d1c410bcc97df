// The instructions that treat each lane on its own, one on a line. They have XLA's results at the
// edges too. The elementary functions are xsimd's.
#include <cmath>

#include "cpu/tapes/frame.h"
#include "cpu/vectors/combine.h"
#include "cpu/vectors/isa_xsimd.h"

namespace jsegment {
namespace {

// T is the type that `function` takes: vectors of lanes, of their integers, or xsimd's batches.
template <class T, class A>
JSEGMENT_INLINE T read_as(Lanes<A> lanes) {
  if constexpr (std::is_same_v<T, Ints<A>>) {
    return as_ints(lanes);
  } else {
    return T(lanes);
  }
}

template <class A, class T>
JSEGMENT_INLINE Lanes<A> as_lanes(T result) {
  if constexpr (std::is_same_v<T, Ints<A>>) {
    return from_ints<A>(result);
  } else {
    return __builtin_bit_cast(Lanes<A>, result);
  }
}

template <class A, class T, class Function, size_t... kOperand>
Opcode lanewise(const char* name, const Function& function, std::index_sequence<kOperand...>) {
  static const Function kept = function;
  const auto run = [](const Instruction& in, Frame& frame) __attribute__((flatten)) {
    for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
      SlotOf<A>* result = &chunk[in.result];
      const uint32_t* at = in.operands;
      for (int left = in.items; left--; at += sizeof...(kOperand), ++result) {
        const SlotOf<A>* const operands[] = {&chunk[at[kOperand]]...};
        for (int v = 0; v < kSlotVectors; ++v) {
          result->vectors[v] = as_lanes<A>(kept(read_as<T, A>(operands[kOperand]->vectors[v])...));
        }
      }
    });
  };
  return {name, Form::kLanewise, sizeof...(kOperand), run};
}

template <class A, class T>
struct Adder {
  Opcodes& opcodes;

  template <class Function>
  void operator()(const char* name, const Function& function) const {
    constexpr int kArity = std::is_invocable_v<Function, T>      ? 1
                           : std::is_invocable_v<Function, T, T> ? 2
                                                                 : 3;
    opcodes.push_back(lanewise<A, T>(name, function, std::make_index_sequence<kArity>{}));
  }
};

template <class V, class Function>
__attribute__((noinline)) V lane_by_lane(V a, V b, const Function& function) {
  for (int i = 0; i < kLanesOf<V>; ++i) a[i] = function(a[i], b[i]);
  return a;
}

// xsimd's results, but the C library's in the lanes that are `rare`, where xsimd's are wrong.
template <class A, class Function>
JSEGMENT_INLINE xsimd::batch<A> patched(xsimd::batch<A> results, xsimd::batch_bool<A> rare,
                                        const Function& function, xsimd::batch<A> a,
                                        xsimd::batch<A> b = A(0)) {
  if (!xsimd::any(rare)) return results;
  const xsimd::batch<A> exact(lane_by_lane(as_lanes<A>(a), as_lanes<A>(b), function));
  return xsimd::select(rare, exact, results);
}

// It is exact, as C's fmod is.
template <class A>
JSEGMENT_INLINE xsimd::batch<A> remainder(xsimd::batch<A> a, xsimd::batch<A> b) {
  using B = xsimd::batch<A>;
  constexpr A kLargestQuotient = 1 / std::numeric_limits<A>::epsilon();
  const B x = xsimd::abs(a), y = xsimd::abs(b), quotient = xsimd::floor(x / y);
  if (!kFusesProducts || !xsimd::all(quotient < kLargestQuotient && xsimd::isfinite(y))) {
    return B(
        lane_by_lane(as_lanes<A>(a), as_lanes<A>(b), [](A p, A q) { return std::fmod(p, q); }));
  }
  const auto less = [&](B times) {
    return B(add_product(as_lanes<A>(x), as_lanes<A>(-times), as_lanes<A>(y)));
  };
  const B rest = less(quotient);  // It is negative if the quotient was rounded up.
  return xsimd::copysign(xsimd::select(rest < A(0), less(quotient - A(1)), rest), a);
}

// xsimd's is exp(b log a), which is accurate enough only with bits to spare.
template <class A>
JSEGMENT_INLINE Lanes<A> power(Lanes<A> a, Lanes<A> b) {
  using B = xsimd::batch<A>;
  if constexpr (sizeof(A) == 4) {
    if (xsimd::all(B(a) > A(0) && xsimd::isfinite(B(a)) && xsimd::isfinite(B(b)))) {
      float bases[kLanes<A>], exponents[kLanes<A>];
      store<A, kLanes<A>>(bases, a), store<A, kLanes<A>>(exponents, b);
      for (int i = 0; i < kLanes<A>; i += kLanes<double>) {
        const xsimd::batch<double> x(load<double, kLanes<double>>(bases + i));
        const xsimd::batch<double> y(load<double, kLanes<double>>(exponents + i));
        store<double, kLanes<double>>(bases + i, as_lanes<double>(xsimd::exp(y * xsimd::log(x))));
      }
      return load<A, kLanes<A>>(bases);
    }
  }
  return lane_by_lane(a, b, [](A x, A y) { return std::pow(x, y); });
}

template <class T, class A>
JSEGMENT_INLINE Lanes<A> rounded_to(Lanes<A> x) {
  T stored[kLanes<A>];
  store<A, kLanes<A>>(stored, x);
  return load<A, kLanes<A>>(stored);
}

// Doubles divide int32 exactly. XLA gives -1 for a divisor of 0, and wraps the one overflow.
template <class I>
JSEGMENT_INLINE I quotient(I a, I b) {
  const I safe = b == 0 || b == -1 ? 1 : b;
  int32_t top[kLanesOf<I>], bottom[kLanesOf<I>];
  std::memcpy(top, &a, sizeof a), std::memcpy(bottom, &safe, sizeof safe);
#pragma omp simd
  for (int i = 0; i < kLanesOf<I>; ++i) top[i] = double(top[i]) / bottom[i];
  I whole;
  std::memcpy(&whole, top, sizeof whole);
  return b == 0 ? -1 : b == -1 ? -whole : whole;
}

// It saturates, and gives 0 for NaN.
template <class A>
JSEGMENT_INLINE Ints<A> truncated(Lanes<A> x) {
  const auto is = [](auto holds)
                      JSEGMENT_LAMBDA { return __builtin_convertvector(holds, Ints<A>); };
  const Lanes<A> inside = x > A(-0x1p31) && x < A(0x1p31) ? x : Lanes<A>{};
  const Ints<A> whole = __builtin_convertvector(inside, Ints<A>);
  return is(x >= A(0x1p31)) ? INT32_MAX : is(x <= A(-0x1p31)) ? INT32_MIN : whole;
}

template <class A>
void add_as(Opcodes& opcodes) {
  using V = Lanes<A>;
  using I = Ints<A>;
  using U = Like<uint32_t, I>;
  using B = xsimd::batch<A>;
  static_assert(B::size == kLanes<A>);
  const Adder<A, V> on_lanes{opcodes};
  const Adder<A, I> on_ints{opcodes};
  const Adder<A, B> on_batches{opcodes};
  static constexpr auto truth = [](auto holds) JSEGMENT_LAMBDA {
    return __builtin_convertvector(holds, decltype(V{} < 0)) ? splat<V>(A(1)) : V{};
  };

  on_lanes("select", [](V which, V a, V b) { return which != 0 ? b : a; });
  on_lanes("div", [](V a, V b) { return a / b; });
  on_lanes("max", [](V a, V b) { return Max::apply(a, b); });
  on_lanes("min", [](V a, V b) { return Min::apply(a, b); });
  on_lanes("lt", [](V a, V b) { return truth(a < b); });
  on_lanes("le", [](V a, V b) { return truth(a <= b); });
  on_lanes("eq", [](V a, V b) { return truth(a == b); });
  on_lanes("ne", [](V a, V b) { return truth(a != b); });
  on_lanes("sign", [](V x) { return x > 0 ? splat<V>(A(1)) : x < 0 ? splat<V>(A(-1)) : x; });
  on_lanes("pow", [](V a, V b) { return power<A>(a, b); });
  on_lanes("to_float32", [](V x) { return rounded_to<float, A>(x); });
  on_lanes("to_bfloat16", [](V x) { return rounded_to<BFloat16, A>(x); });
  on_lanes("to_float16", [](V x) { return rounded_to<Float16, A>(x); });
  on_lanes("to_int32", [](V x) { return truncated<A>(x); });
  on_lanes("to_bits", [](V x) { return (I) __builtin_convertvector(x, Like<float, V>); });

  on_ints("from_bits", [](I x) { return __builtin_convertvector((Like<float, V>)x, V); });
  on_ints("from_int32", [](I x) { return __builtin_convertvector(x, V); });
  on_ints("int_add", [](I a, I b) { return (I)((U)a + (U)b); });
  on_ints("int_sub", [](I a, I b) { return (I)((U)a - (U)b); });
  on_ints("int_mul", [](I a, I b) { return (I)((U)a * (U)b); });
  on_ints("int_div", [](I a, I b) { return quotient(a, b); });
  on_ints("int_max", [](I a, I b) { return a > b ? a : b; });
  on_ints("int_min", [](I a, I b) { return a < b ? a : b; });
  on_ints("int_lt", [](I a, I b) { return truth(a < b); });
  on_ints("int_le", [](I a, I b) { return truth(a <= b); });
  on_ints("int_eq", [](I a, I b) { return truth(a == b); });
  on_ints("int_ne", [](I a, I b) { return truth(a != b); });
  on_ints("int_and", [](I a, I b) { return a & b; });
  on_ints("int_or", [](I a, I b) { return a | b; });
  on_ints("int_xor", [](I a, I b) { return a ^ b; });
  on_ints("int_shift_left", [](I a, I b) { return (U)b < 32 ? (I)((U)a << ((U)b & 31)) : I{}; });
  on_ints("int_shift_right", [](I a, I b) { return a >> ((U)b < 32 ? b : 31); });
  on_ints("int_shift_right_logical",
          [](I a, I b) { return (U)b < 32 ? (I)((U)a >> ((U)b & 31)) : I{}; });

  on_batches("abs", [](B x) { return xsimd::abs(x); });
  on_batches("floor", [](B x) { return xsimd::floor(x); });
  on_batches("ceil", [](B x) { return xsimd::ceil(x); });
  on_batches("round_to_even", [](B x) { return xsimd::nearbyint(x); });
  on_batches("round_away", [](B x) { return xsimd::round(x); });
  on_batches("rem", [](B a, B b) { return remainder<A>(a, b); });
  on_batches("sqrt", [](B x) { return xsimd::sqrt(x); });
  on_batches("rsqrt", [](B x) { return A(1) / xsimd::sqrt(x); });
  on_batches("cbrt", [](B x) { return xsimd::cbrt(x); });
  // xsimd's exponentials overflow a little early.
  static constexpr A kLargestExponent = std::numeric_limits<A>::max_exponent - 2;
  static constexpr auto overflows = [](B x, A unit) {
    return xsimd::abs(x - (kLargestExponent + 1) * unit) < 2 * unit;
  };
  on_batches("exp", [](B x) {
    return patched(xsimd::exp(x), overflows(x, M_LN2), [](A y, A) { return std::exp(y); }, x);
  });
  on_batches("exp2", [](B x) {
    return patched(xsimd::exp2(x), overflows(x, 1), [](A y, A) { return std::exp2(y); }, x);
  });
  on_batches("expm1", [](B x) {
    return patched(xsimd::expm1(x), overflows(x, M_LN2), [](A y, A) { return std::exp(y); }, x);
  });
  on_batches("log", [](B x) { return xsimd::log(x); });
  on_batches("log2", [](B x) { return xsimd::log2(x); });
  on_batches("log1p", [](B x) { return xsimd::log1p(x); });
  on_batches("logistic", [](B x) { return A(1) / (A(1) + xsimd::exp(-x)); });
  on_batches("sin", [](B x) { return xsimd::sin(x); });
  on_batches("cos", [](B x) { return xsimd::cos(x); });
  on_batches("tan", [](B x) { return xsimd::tan(x); });
  on_batches("asin", [](B x) { return xsimd::asin(x); });
  on_batches("acos", [](B x) { return xsimd::acos(x); });
  on_batches("atan", [](B x) { return xsimd::atan(x); });
  on_batches("atan2", [](B a, B b) {
    const auto rare = b == A(0) || a == A(0) || !xsimd::isfinite(b);
    return patched(xsimd::atan2(a, b), rare, [](A y, A x) { return std::atan2(y, x); }, a, b);
  });
  on_batches("sinh", [](B x) { return xsimd::sinh(x); });
  on_batches("cosh", [](B x) { return xsimd::cosh(x); });
  on_batches("tanh", [](B x) { return xsimd::tanh(x); });
  on_batches("asinh", [](B x) { return xsimd::asinh(x); });
  on_batches("acosh", [](B x) { return xsimd::select(x < A(1), B(NAN), xsimd::acosh(x)); });
  on_batches("atanh", [](B x) { return xsimd::atanh(x); });
  if constexpr (sizeof(A) == 4) {
    on_batches("erf", [](B x) { return xsimd::erf(x); });
    on_batches("erfc", [](B x) { return xsimd::erfc(x); });
  } else {  // xsimd's are off by tens of ulps, and far more in the tail.
    on_lanes("erf", [](V x) { return lane_by_lane(x, x, [](A y, A) { return std::erf(y); }); });
    on_lanes("erfc", [](V x) { return lane_by_lane(x, x, [](A y, A) { return std::erfc(y); }); });
  }
}

}  // namespace

void add_functions(bool wide, Opcodes& opcodes) {
  (wide ? add_as<double> : add_as<float>)(opcodes);
}

}  // namespace jsegment
