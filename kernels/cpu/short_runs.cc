#include "cpu/short_runs.h"

#include <utility>

#include "cpu/combine.h"
#include "cpu/lists.h"
#include "cpu/lookahead.h"

namespace jsegment {
namespace {

// For a row that K vectors of N columns cover. The last overlaps the one before it.
template <class Combine, class A, int N, int K>
class RunningTotal {
 public:
  using V = Register<A, N>;

  // Adds term(column), or starts again from it in a new group, and stores the total.
  template <class Term>
  JSEGMENT_INLINE void add(int32_t group, int64_t width, A* to, const Term& term) {
    const auto at = [=](int k) JSEGMENT_LAMBDA { return k && k == K - 1 ? width - N : k * N; };
    const Ids groups = splat<Ids>(group), goes_on = groups == std::exchange(groups_, groups);
    // With a fused product, each edge would wait longer for the one before it.
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      const V identity = splat<V>(Combine::template kIdentity<A>);
      totals_[k] = Combine::apply(goes_on ? totals_[k] : identity, term(at(k)));
    });
    unrolled<K>([&](int k) JSEGMENT_LAMBDA { store<A, N>(to + at(k), totals_[k]); });
  }

 private:
  using Ids = decltype(V{} < V{});
  V totals_[K]{};
  Ids groups_ = ~Ids{};
};

template <bool kWeighted, int N, int K, class A>
void add_rows(const Terms<A>& given, const Range edges, const int64_t width, A* to) {
  const Terms<A> terms = given;  // No store can change a local.
  const char* const data = static_cast<const char*>(terms.data);
  const int64_t row_bytes = terms.stride * sizeof(A), first = terms.groups[edges.begin];
  const Lookahead<K * N * sizeof(A), N * sizeof(A)> lookahead(terms, data, row_bytes,
                                                              width * sizeof(A));
  RunningTotal<Sum, A, N, K> total;
  lookahead.template with_hints<Sum, A>([&](Hints hints) JSEGMENT_LAMBDA {
    const int32_t* const later = terms.list + hints.lead;
    for (int64_t i = edges.begin; i < edges.end; ++i) {
      lookahead.expect(hints, data, later[i] * row_bytes);
      const A* row = reinterpret_cast<const A*>(data + terms.list[i] * row_bytes);
      const int32_t group = terms.groups[i];
      const auto weight = splat<Register<A, N>>(kWeighted ? terms.weights[i] : 1);
      total.add(group, width, to + (group - first) * width, [&](int64_t c) JSEGMENT_LAMBDA {
        return kWeighted ? load<A, N>(row + c) * weight : load<A, N>(row + c);
      });
    }
  });
}

// For rows of one vector that lie one after another. Such an edge takes less work than its wait for
// the one before it, so two halves take turns.
template <class Combine, int N, class A>
void add_dense(const Terms<A>& terms, const Range edges, int64_t, A* to) {
  const A* const rows = static_cast<const A*>(terms.data) + int64_t{terms.list[0]} * N;
  const int32_t* const groups = terms.groups;
  const int64_t first = groups[edges.begin];
  const auto add = [&](RunningTotal<Combine, A, N, 1>& total, int64_t i) JSEGMENT_LAMBDA {
    total.add(groups[i], N, to + (groups[i] - first) * N,
              [&](int64_t) JSEGMENT_LAMBDA { return load<A, N>(rows + i * N); });
  };
  int64_t middle = edges.end - edges.size() / 2;
  while (middle < edges.end && groups[middle] == groups[middle - 1]) ++middle;
  RunningTotal<Combine, A, N, 1> early, late;
  int64_t i = edges.begin, j = middle;
  for (constexpr int kTurn = 2; j + kTurn <= edges.end; i += kTurn, j += kTurn) {
    constexpr int64_t kRowBytes = N * sizeof(A);
    prefetch(rows, (edges.end + 2 * (j - middle)) * kRowBytes, 2 * kTurn * kRowBytes);
    unrolled<kTurn>([&](int k) JSEGMENT_LAMBDA {
      add(early, i + k);
      add(late, j + k);
    });
  }
  for (; j < edges.end; ++j) add(late, j);
  for (; i < middle; ++i) add(early, i);
}

template <class Combine, class A>
auto loop_for(int64_t width, bool dense, bool weighted) {
  decltype(ShortRuns<A>::add) loop;
  with_vectors<A, 1, kShortRowBytes / kVectorBytes>(width, [&](auto lanes, auto vectors) {
    loop = add_dense<Combine, lanes, A>;
    if constexpr (std::is_same_v<Combine, Sum>) {
      if (!dense) loop = add_rows<false, lanes, vectors, A>;
    }
    if constexpr (kWeighs<Combine, A>) {
      if (weighted) loop = add_rows<true, lanes, vectors, A>;
    }
  });
  return loop;
}

// Returns 0 if the list ever decreases. It refuses some long runs too, and all that exceed kLap.
int count_runs(const int32_t* list, int size) {
  for (int i = kLap / 2; i < size; i += kLap / 2) {
    if (list[i] == list[i - kLap / 2]) return 0;
  }
  Ints starts{}, falls{};
  const auto step = [&](int64_t i, Ints lanes) JSEGMENT_LAMBDA {
    starts += (ints(list + i - 1) < ints(list + i)) & lanes;
    falls += (ints(list + i) < ints(list + i - 1)) & lanes;
  };
  int i = 1;
  for (; i + kIdLanes <= size; i += kIdLanes) step(i, ~Ints{});
  step(i, ints(Index::from(0).list) < size - i);
  const auto count = [](Ints lanes) { return -fold_lanes<Sum, int32_t, kIdLanes>(lanes); };
  return count(falls) ? 0 : 1 + count(starts);
}

}  // namespace

template <class Combine, class A>
ShortRuns<A> find_short_runs(const Terms<A>& terms, int64_t width, int64_t groups) {
  if (terms.type != kTypeOf<A> || terms.heads > 1 || terms.probes) return {};
  const bool dense =
      terms.consecutive && terms.stride == width && !terms.weights && is_one_vector<A>(width);
  if (!dense && kIsExtreme<Combine>) return {};
  const int64_t size = terms.size, span = int64_t{terms.groups[size - 1]} - terms.groups[0] + 1;
  const int64_t bytes = width * sizeof(A);
  const int64_t longest = dense ? short_dense_run(width, bytes) : short_run(bytes, groups);
  if (span < 2 || span * longest < size) return {};
  const int runs = count_runs(terms.groups, size);
  if (runs * longest < size) return {};
  if (!terms.consecutive && !all_within(terms.list, size, {0, terms.rows})) return {};
  for (int i = 0; i < size; i += kPiece) terms.expect_lists(i, terms.weights);
  return {loop_for<Combine, A>(width, dense, terms.weights), runs < span};
}

template ShortRuns<float> find_short_runs<Sum>(const Terms<float>&, int64_t, int64_t);
template ShortRuns<double> find_short_runs<Sum>(const Terms<double>&, int64_t, int64_t);
template ShortRuns<int32_t> find_short_runs<Sum>(const Terms<int32_t>&, int64_t, int64_t);
template ShortRuns<float> find_short_runs<Max>(const Terms<float>&, int64_t, int64_t);
template ShortRuns<double> find_short_runs<Max>(const Terms<double>&, int64_t, int64_t);
template ShortRuns<int32_t> find_short_runs<Max>(const Terms<int32_t>&, int64_t, int64_t);
template ShortRuns<float> find_short_runs<Min>(const Terms<float>&, int64_t, int64_t);
template ShortRuns<double> find_short_runs<Min>(const Terms<double>&, int64_t, int64_t);
template ShortRuns<int32_t> find_short_runs<Min>(const Terms<int32_t>&, int64_t, int64_t);

}  // namespace jsegment
