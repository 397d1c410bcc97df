// Sums of products, and the products with learned matrices.
#include "cpu/tapes/frame.h"
#include "cpu/vectors/prefetch.h"
#include "cpu/vectors/transpose.h"

namespace jsegment {
namespace {

// Half of the registers hold totals.
constexpr int kHeldSlots = kRegisters / 2 / kSlotVectors;

// The factors of a sum are at most 1, and a power of two that multiplies the whole sum makes up for
// that. So no factor makes a term overflow on the way. term(words, t, v) gives a term's two sides.
template <class A, class Count, class Term>
JSEGMENT_INLINE void add_terms(const Instruction& in, Chunk<A> chunk, const uint32_t* at,
                               Count terms, int words, const Term& term) {
  const auto for_items = [&](const auto& finish) JSEGMENT_LAMBDA {
    SlotOf<A>*result = &chunk[in.result], *const end = result + in.items;
    for (int64_t item = 0; result < end; at += words, ++result, ++item) {
      Lanes<A> sums[kSlotVectors];
      repeat(terms, [&](int t) JSEGMENT_LAMBDA {
        for_vectors([&](int v) JSEGMENT_LAMBDA {
          const auto [a, b] = term(at + 1, item, t, v);
          sums[v] = t ? add_product(sums[v], a, b) : a * b;
        });
      });
      for_vectors([&](int v) JSEGMENT_LAMBDA { sums[v] = finish(sums[v], v); });
      for_vectors([&](int v) JSEGMENT_LAMBDA { result->vectors[v] = sums[v]; });
    }
  };
  if (in.is_bare) return for_items([](Lanes<A> sum, int) JSEGMENT_LAMBDA { return sum; });
  const auto scale = splat<Lanes<A>>(*static_cast<const A*>(in.factors));
  for_items([&](Lanes<A> sum, int v)
                JSEGMENT_LAMBDA { return add_product(chunk[*at].vectors[v], sum, scale); });
}

template <class A>
using Sides = std::pair<Lanes<A>, Lanes<A>>;

template <class A, bool kWeighted>
void products(const Instruction& in, Frame& frame) {
  const A* const shared = kWeighted ? reinterpret_cast<A*>(frame.buffers[in.port]) : nullptr;
  const A* const factors = static_cast<const A*>(in.factors) + 1;
  with_count<kMostTerms>(in.terms, [&](auto terms) JSEGMENT_LAMBDA {
    for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
      add_terms(in, chunk, in.operands, terms, 1 + 2 * terms,
                [&](const uint32_t* at, int64_t item, int t, int v) JSEGMENT_LAMBDA {
                  const A factor = factors[item * terms + t];
                  const uint32_t other = at[terms + t];
                  return Sides<A>{chunk[at[t]].vectors[v],
                                  kWeighted ? splat<Lanes<A>>(factor) * shared[other]
                                            : factor * chunk[other].vectors[v]};
                });
    });
  });
}

// The items have the same second factors, which stay in registers.
template <class A>
void combine(const Instruction& in, Frame& frame) {
  const A* const factors = static_cast<const A*>(in.factors) + 1;
  with_count<kMostTerms>(in.terms, [&](auto terms) JSEGMENT_LAMBDA {
    for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
      Lanes<A> common[decltype(terms)::value][kSlotVectors];
      repeat(terms, [&](int t) JSEGMENT_LAMBDA {
        for_vectors([&](int v) JSEGMENT_LAMBDA {
          common[t][v] = factors[t] * chunk[in.operands[t]].vectors[v];
        });
      });
      add_terms(in, chunk, in.operands + terms, terms, 1 + terms,
                [&](const uint32_t* at, int64_t, int t, int v)
                    JSEGMENT_LAMBDA { return Sides<A>{chunk[at[t]].vectors[v], common[t][v]}; });
    });
  });
}

// Gives kHeldSlots items from `first` on. The weight of item j in term t is
// weights[t * to_term + offset(j)]. ask(weights, t) may prefetch.
template <class A, class Offset, class Ask>
JSEGMENT_INLINE void multiply(const Instruction& in, Chunk<A> chunk, int first, const A* weights,
                              int64_t to_term, const Offset& offset, const Ask& ask) {
  using V = Lanes<A>;
  V sums[kHeldSlots][kSlotVectors] = {};
  const uint32_t* const inputs = in.operands + 1;
#pragma GCC unroll 2
  for (int64_t t = 0, terms = in.terms; t < terms; ++t, weights += to_term) {
    ask(weights, t);
    V input[kSlotVectors];
    for_vectors([&](int v)
                    JSEGMENT_LAMBDA { input[v] = chunk[inputs[t]].vectors[v], pin(input[v]); });
    unrolled<kHeldSlots>([&](int j) JSEGMENT_LAMBDA {
      const V weight = splat<V>(weights[offset(j)]);
      for_vectors([&](int v)
                      JSEGMENT_LAMBDA { sums[j][v] = add_product(sums[j][v], input[v], weight); });
    });
  }
  const bool adds = in.operands[0] != kZero * kSlotBytes;
  SlotOf<A>* const results = &chunk[in.result] + first;
  const int left = in.items - first;
  unrolled<kHeldSlots>([&](int j) JSEGMENT_LAMBDA {
    if (j >= left) return;
    for_vectors([&](int v) JSEGMENT_LAMBDA {
      results[j].vectors[v] = adds ? results[j].vectors[v] + sums[j][v] : sums[j][v];
    });
  });
}

// The matrix has a row for each term, or if it is transposed, for each item.
template <class A, bool kTransposed>
void matmul(const Instruction& in, Frame& frame) {
  const Port& port = frame.ports[in.port];
  const int64_t to_term = kTransposed ? 1 : port.width, to_item = kTransposed ? port.width : 1;
  const bool is_far = port.rows * port.width * int64_t{sizeof(A)} > kFarMatrixBytes;
  // The next instruction most likely has the next items.
  const auto ask_for_next = [&](const A* weights, uint64_t t) JSEGMENT_LAMBDA {
    prefetch_list(weights, (kMostItems + kTransposed * (t % kHeldSlots)) * to_item * sizeof(A));
  };
  const auto ask_nothing = [](const A*, uint64_t) JSEGMENT_LAMBDA {};
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    for (int first = 0; first < in.items; first += kHeldSlots) {
      const A* const weights =
          reinterpret_cast<A*>(frame.buffers[in.port]) + in.place + first * to_item;
      const int last = in.items - first - 1;
      const auto each = [&](int j) JSEGMENT_LAMBDA { return j * to_item; };
      const auto up_to_last = [&](int j) JSEGMENT_LAMBDA { return std::min(j, last) * to_item; };
      if (last < kHeldSlots - 1) {
        multiply(in, chunk, first, weights, to_term, up_to_last, ask_nothing);
      } else if (is_far) {
        multiply(in, chunk, first, weights, to_term, each, ask_for_next);
      } else {
        multiply(in, chunk, first, weights, to_term, each, ask_nothing);
      }
    }
  });
}

// Adds to kWide vectors of columns of a gradient. One side is transposed so that its columns are in
// the lanes, and the other is broadcast from its slots.
template <class A, int kWide>
JSEGMENT_INLINE void add_outer(const Instruction& in, Chunk<A> chunk, int column, A* totals,
                               int64_t stride) {
  using V = Lanes<A>;
  constexpr int N = kLanes<A>, kTall = std::min(kRegisters / 2 / kWide, kOuterRows);
  V rows[kChunkRows<A>][kWide];
  for (int c = 0; c < kWide; ++c) {
    const uint32_t* const from = in.operands + in.terms + column + c * N;
    const int count = in.items - column - c * N;
    for (int v = 0; v < kSlotVectors; ++v) {
      V tile[N];
      unrolled<N>([&](int i)
                      JSEGMENT_LAMBDA { tile[i] = chunk[i < count ? from[i] : 0].vectors[v]; });
      transpose(tile);
      unrolled<N>([&](int i) JSEGMENT_LAMBDA { rows[v * N + i][c] = tile[i]; });
    }
  }
  for (int k = 0; k < in.terms; k += kTall, totals += kTall * stride) {
    V sums[kTall][kWide] = {};
    const A* inputs[kTall];
    unrolled<kTall>([&](int j) JSEGMENT_LAMBDA {
      inputs[j] = reinterpret_cast<A*>(&chunk[in.operands[k + j]]);
      unrolled<kWide>([&](int c)
                          JSEGMENT_LAMBDA { __builtin_prefetch(totals + j * stride + c * N, 1); });
    });
#pragma GCC unroll 2
    for (int64_t lane = 0; lane < chunk.live; ++lane) {
      V row[kWide];
      unrolled<kWide>([&](int c) JSEGMENT_LAMBDA { row[c] = rows[lane][c], pin(row[c]); });
      unrolled<kTall>([&](int j) JSEGMENT_LAMBDA {
        const V input = splat<V>(inputs[j][lane]);
        unrolled<kWide>(
            [&](int c) JSEGMENT_LAMBDA { sums[j][c] = add_product(sums[j][c], row[c], input); });
      });
    }
    unrolled<kTall * kWide>([&](int i) JSEGMENT_LAMBDA {
      A* const to = totals + i / kWide * stride + i % kWide * N;
      store<A, N>(to, load<A, N>(to) + sums[i / kWide][i % kWide]);
    });
  }
}

template <class A>
void outer(const Instruction& in, Frame& frame) {
  const Partial& partial = frame.partials[in.port];
  A* const totals = reinterpret_cast<A*>(partial.rows) + in.place;
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    int column = 0;
    for (; column + kLanes<A> < in.items; column += 2 * kLanes<A>) {
      add_outer<A, 2>(in, chunk, column, totals + column, partial.stride);
    }
    if (column < in.items) add_outer<A, 1>(in, chunk, column, totals + column, partial.stride);
  });
}

template <class A>
void add_as(Opcodes& opcodes) {
  opcodes.push_back({"products", Form::kProducts, 0, products<A, false>});
  opcodes.push_back({"weighted", Form::kWeighted, 0, products<A, true>});
  opcodes.push_back({"combine", Form::kCombine, 0, combine<A>});
  opcodes.push_back({"matmul", Form::kMatmul, 0, matmul<A, false>});
  opcodes.push_back({"matmul_transposed", Form::kMatmulT, 0, matmul<A, true>});
  opcodes.push_back({"outer", Form::kOuter, 0, outer<A>});
}

}  // namespace

void add_products(bool wide, Opcodes& opcodes) { (wide ? add_as<double> : add_as<float>)(opcodes); }

}  // namespace jsegment
