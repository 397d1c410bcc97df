// A slot holds one value for each edge of a group. Groups are independent, so threads share them. A
// sum takes two steps: each group totals its runs of one id, and those are then added in order.
#include "cpu/ops/tape.h"

#include <cmath>

#include "cpu/edges/panel.h"
#include "cpu/ops/tape_slots.h"
#include "cpu/vectors/combine.h"
#include "cpu/vectors/folds.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

constexpr int kVectors = kSlotBytes / kVectorBytes;
template <class A>
constexpr int kGroup = kSlotBytes / sizeof(A);

// Exchanges the rows and the columns of N vectors of N lanes.
template <int N, class V>
JSEGMENT_INLINE void transpose(V* tile) {
  unrolled<__builtin_ctz(N)>([&](int) JSEGMENT_LAMBDA {
    V next[N];
    unrolled<N>([&](int i) JSEGMENT_LAMBDA {
      next[i] = interleave<N>(tile[i / 2], tile[i / 2 + N / 2], i % 2);
    });
    unrolled<N>([&](int i) JSEGMENT_LAMBDA { tile[i] = next[i]; });
  });
}

template <class A>
class Interpreter {
  static constexpr int N = kLanes<A>, G = kGroup<A>;
  using V = Vector<A, N>;
  struct Slot {
    V vectors[kVectors];
  };
  struct Slots {
    char* first;
    JSEGMENT_INLINE Slot& operator[](uint32_t offset) const {
      return *reinterpret_cast<Slot*>(first + offset);
    }
  };
  struct Pair {
    V a, b;
  };
  // Where each edge of the group has its row.
  struct Rows {
    A* of[G];
    bool goes_on[G];  // For a sum, whether the edge is in the run of the one before it.
    bool sums, one_run;
  };

  using Words = const int32_t*;

 public:
  Interpreter(const Tape& tape, int64_t edges, const std::vector<Matrix>& matrices, int64_t widest)
      : tape_(tape),
        edges_(edges),
        matrices_(matrices),
        memory_(tape.slots),
        slots_{reinterpret_cast<char*>(memory_.get())},
        rows_(matrices.size()),
        zeros_(widest),
        spare_(widest) {
    for (V& one : slots_[0].vectors) one = splat<V>(A{1});
    for (V& zero : slots_[kSlotBytes].vectors) zero = -V{};
  }

  void run(int64_t first) {
    for (size_t i = 0; i < rows_.size(); ++i) point(tape_.ports[i], matrices_[i], first, rows_[i]);
    const double* factors = tape_.factors.data();
    for (Words at = tape_.words.data(), end = at + tape_.words.size(); at < end;) {
      const auto code = static_cast<Code>(at[0]);
      const int items = at[1];
      at += 2;
      if (code == Code::kLoad) {
        at = load_columns(at, items);
      } else if (code == Code::kStore) {
        at = store_columns(at, items);
      } else if (code >= Code::kSelect) {
        at = apply(code, at, items, slots_);
      } else {
        with_count<kMostTerms>(*at, [&](auto terms) JSEGMENT_LAMBDA {
          at = code == Code::kCombine ? combine<terms>(at + 1, items, factors, slots_)
                                      : products<terms>(at + 1, items, factors, slots_);
          factors += terms;
        });
      }
    }
  }

 private:
  // Lanes past the last edge read its rows, and write a spare one.
  void point(const Port& port, const Matrix& matrix, int64_t first, Rows& rows) {
    rows.sums = rows.one_run = port.access == Access::kSummed;
    A* const data = reinterpret_cast<A*>(rows.sums ? matrix.runs : matrix.data);
    for (int64_t lane = 0, run = first; lane < G; ++lane) {
      const int64_t edge = std::min(first + lane, edges_ - 1);
      const int64_t id = matrix.ids ? matrix.ids[edge] : edge;
      int64_t row =
          port.access == Access::kShared ? 0 : std::clamp<int64_t>(id, 0, matrix.rows - 1);
      if (rows.sums) {
        rows.goes_on[lane] = lane > 0 && edge == first + lane && id == matrix.ids[edge - 1];
        if (lane > 0 && !rows.goes_on[lane]) run = edge, rows.one_run = false;
        row = run;
      }
      rows.of[lane] = data + row * port.width;
      if (port.access == Access::kOrZero && row != id) rows.of[lane] = zeros_.data();
      if (port.access >= Access::kWritten && edge != first + lane) rows.of[lane] = spare_.data();
    }
  }

  // Each item is its start plus the sum of its terms. term(its words, t, v) gives the two factors
  // of one.
  template <int kTerms, int kWords, class Term>
  static JSEGMENT_INLINE Words add_terms(Words at, int items, Slots slots, const Term& term) {
    for (; items--; at += 2 + kWords) {
      Slot sum;
      unrolled<kTerms>([&](int t) JSEGMENT_LAMBDA {
        unrolled<kVectors>([&](int v) JSEGMENT_LAMBDA {
          const auto [a, b] = term(at + 2, t, v);
          sum.vectors[v] = t ? add_product(sum.vectors[v], a, b) : a * b;
        });
      });
      const Slot& start = slots[at[1]];
      Slot& result = slots[at[0]];
      unrolled<kVectors>(
          [&](int v) JSEGMENT_LAMBDA { result.vectors[v] = start.vectors[v] + sum.vectors[v]; });
    }
    return at;
  }

  template <int kTerms>
  static __attribute__((noinline)) Words products(Words at, int items, const double* factors,
                                                  Slots slots) {
    V scales[kTerms];
    unrolled<kTerms>([&](int t)
                         JSEGMENT_LAMBDA { scales[t] = splat<V>(static_cast<A>(factors[t])); });
    return add_terms<kTerms, 2 * kTerms>(
        at, items, slots, [&](Words pairs, int t, int v) JSEGMENT_LAMBDA {
          return Pair{slots[pairs[2 * t]].vectors[v],
                      scales[t] * slots[pairs[2 * t + 1]].vectors[v]};
        });
  }

  // The items have the same second factors, which stay in registers.
  template <int kTerms>
  static __attribute__((noinline)) Words combine(Words at, int items, const double* factors,
                                                 Slots slots) {
    V shared[kTerms][kVectors];
    unrolled<kTerms>([&](int t) JSEGMENT_LAMBDA {
      unrolled<kVectors>([&](int v) JSEGMENT_LAMBDA {
        shared[t][v] = static_cast<A>(factors[t]) * slots[at[t]].vectors[v];
      });
    });
    return add_terms<kTerms, kTerms>(at + kTerms, items, slots,
                                     [&](Words own, int t, int v) JSEGMENT_LAMBDA {
                                       return Pair{slots[own[t]].vectors[v], shared[t][v]};
                                     });
  }

  static __attribute__((noinline)) Words apply(Code code, Words at, int items, Slots slots) {
    const auto lanes = [&](int operands, const auto& f) JSEGMENT_LAMBDA {
      for (; items--; at += operands + 1) {
        const Slot &a = slots[at[1]], &b = slots[at[std::min(operands, 2)]],
                   &c = slots[at[operands]];
        Slot& result = slots[at[0]];
        for (int v = 0; v < kVectors; ++v)
          result.vectors[v] = f(a.vectors[v], b.vectors[v], c.vectors[v]);
      }
      return at;
    };
    const auto function = [&](const auto& f) JSEGMENT_LAMBDA {
      return lanes(1, [&](V x, V, V) JSEGMENT_LAMBDA {
        for (int i = 0; i < N; ++i) x[i] = f(x[i]);
        return x;
      });
    };
    const V one = splat<V>(A{1}), zero{};
    switch (code) {
      case Code::kSelect: return lanes(3, [&](V which, V a, V b) { return which != zero ? b : a; });
      case Code::kDiv: return lanes(2, [](V a, V b, V) { return a / b; });
      case Code::kPow:
        return lanes(2, [](V a, V b, V) {
          for (int i = 0; i < N; ++i) a[i] = std::pow(a[i], b[i]);
          return a;
        });
      case Code::kMax: return lanes(2, [](V a, V b, V) { return Max::apply(a, b); });
      case Code::kMin: return lanes(2, [](V a, V b, V) { return Min::apply(a, b); });
      case Code::kLt: return lanes(2, [&](V a, V b, V) { return a < b ? one : zero; });
      case Code::kLe: return lanes(2, [&](V a, V b, V) { return a <= b ? one : zero; });
      case Code::kEq: return lanes(2, [&](V a, V b, V) { return a == b ? one : zero; });
      case Code::kSqrt: return function([](A x) { return std::sqrt(x); });
      case Code::kAbs: return function([](A x) { return std::abs(x); });
      case Code::kFloor: return function([](A x) { return std::floor(x); });
      case Code::kExp: return function([](A x) { return std::exp(x); });
      case Code::kExpm1: return function([](A x) { return std::expm1(x); });
      case Code::kLog: return function([](A x) { return std::log(x); });
      case Code::kLog1p: return function([](A x) { return std::log1p(x); });
      case Code::kTanh: return function([](A x) { return std::tanh(x); });
      case Code::kSin: return function([](A x) { return std::sin(x); });
      case Code::kCos: return function([](A x) { return std::cos(x); });
      default: return function([](A x) { return std::erf(x); });
    }
  }

  // Calls body(column, its slots, count) for each tile of some columns. The count of a whole one is
  // a constant.
  template <class Body>
  static JSEGMENT_INLINE Words for_tiles(Words at, int count, const Body& body) {
    int done = 0;
    for (; done + N <= count; done += N) body(at[1] + done, at + 2 + done, Int<N>{});
    if (done < count) body(at[1] + done, at + 2 + done, count - done);
    return at + 2 + count;
  }

  __attribute__((noinline)) Words load_columns(Words at, int items) const {
    A* const* const rows = rows_[at[0]].of;
    const Slots slots = slots_;
    return for_tiles(at, items, [&](int64_t column, Words to, auto count) JSEGMENT_LAMBDA {
      for (int v = 0; v < kVectors; ++v) {
        V tile[N];
        unrolled<N>([&](int i) JSEGMENT_LAMBDA {
          const A* from = rows[v * N + i] + column;
          prefetch(from, 2 * kCacheLine, 1);
          tile[i] = V{};
          std::memcpy(&tile[i], from, count * sizeof(A));
        });
        transpose<N>(tile);
        repeat(count, [&](int i) JSEGMENT_LAMBDA { slots[to[i]].vectors[v] = tile[i]; });
      }
    });
  }

  __attribute__((noinline)) Words store_columns(Words at, int items) const {
    const Rows& rows = rows_[at[0]];
    const Slots slots = slots_;
    return for_tiles(at, items, [&](int64_t column, Words from, auto count) JSEGMENT_LAMBDA {
      const auto write = [&](int edge, V row) JSEGMENT_LAMBDA {
        std::memcpy(rows.of[edge] + column, &row, count * sizeof(A));
      };
      const auto slot = [&](int i) JSEGMENT_LAMBDA -> const Slot& {
        return slots[i < count ? from[i] : 0];
      };
      V tile[N], total{};
      if (rows.one_run) {
        unrolled<N>([&](int i) JSEGMENT_LAMBDA {
          tile[i] = slot(i).vectors[0];
          for (int v = 1; v < kVectors; ++v) tile[i] += slot(i).vectors[v];
        });
        return write(0, fold_together<N, N>(tile));
      }
      for (int v = 0; v < kVectors; ++v) {
        unrolled<N>([&](int i) JSEGMENT_LAMBDA { tile[i] = slot(i).vectors[v]; });
        transpose<N>(tile);
        if (!rows.sums) {
          unrolled<N>([&](int i) JSEGMENT_LAMBDA { write(v * N + i, tile[i]); });
          continue;
        }
        // A run's running total is written at each edge, and the last one stays.
        unrolled<N>([&](int i) JSEGMENT_LAMBDA {
          total = rows.goes_on[v * N + i] ? total + tile[i] : tile[i];
          write(v * N + i, total);
        });
      }
    });
  }

  const Tape& tape_;
  const int64_t edges_;
  const std::vector<Matrix>& matrices_;
  const Scratch<Slot> memory_;
  const Slots slots_;
  std::vector<Rows> rows_;
  std::vector<A> zeros_, spare_;
};

// Adds some columns of each run's total, which is in the row of its first edge.
template <class A>
void add_runs(const Matrix& sum, int64_t width, int64_t edges, Range columns) {
  for (int64_t edge = 0; edge < edges; ++edge) {
    const int64_t id = sum.ids[edge];
    if (id < 0 || id >= sum.rows || (edge % kGroup<A> && id == sum.ids[edge - 1])) continue;
    const A* from = reinterpret_cast<const A*>(sum.runs) + edge * width + columns.begin;
    double* to = reinterpret_cast<double*>(sum.data) + id * width + columns.begin;
    for_columns<double>(columns.size(), [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
      store<double, lanes>(to + c, load<double, lanes>(to + c) + load<double, lanes>(from + c));
    });
  }
}

template <class A>
void run_as(const Tape& tape, int64_t edges, const std::vector<Matrix>& matrices, Pool& pool) {
  int64_t widest = 0;
  std::vector<std::pair<size_t, Range>> sums;
  for (size_t port = 0; port < matrices.size(); ++port) {
    const auto [access, width] = tape.ports[port];
    widest = std::max(widest, width);
    if (access != Access::kSummed) continue;
    const Tiles tiles = Tiles::of_at_most(kPanel / kMostItems, kMostItems, width);
    for (int64_t i = 0; i < tiles.count; ++i) sums.emplace_back(port, tiles[i]);
  }
  // A thread keeps its slots from group to group.
  const int64_t groups = parts_of(edges, kGroup<A>);
  std::atomic<int64_t> next{0};
  pool.for_each(std::min(groups, pool.threads()), [&](int64_t) {
    Interpreter<A> interpreter(tape, edges, matrices, widest);
    for (int64_t group; (group = next++) < groups;) interpreter.run(group * kGroup<A>);
  });
  pool.for_each(sums.size(), [&](int64_t i) {
    const auto [port, columns] = sums[i];
    add_runs<A>(matrices[port], tape.ports[port].width, edges, columns);
  });
}

}  // namespace

void run_tape(const Tape& tape, Type type, int64_t edges, const std::vector<Matrix>& matrices,
              Pool& pool) {
  (type == Type::kF64 ? run_as<double> : run_as<float>)(tape, edges, matrices, pool);
}

}  // namespace jsegment
