#include "cpu/short_runs.h"

#include <utility>

#include "cpu/combine.h"
#include "cpu/lists.h"
#include "cpu/lookahead.h"

namespace jsegment {
namespace {

// For rows that K vectors of N columns cover. The last overlaps the one before it.
template <bool kWeighted, int N, int K, class A>
void add_rows(const Terms<A>& given, const Range edges, const int64_t width, A* to) {
  using V = Register<A, N>;
  using Ids = decltype(V{} < V{});
  const Terms<A> terms = given;  // No store can change a local.
  const char* const data = static_cast<const char*>(terms.data);
  const int64_t row_bytes = terms.stride * sizeof(A), first = terms.groups[edges.begin];
  const Lookahead<K * N * sizeof(A), N * sizeof(A)> lookahead(terms, data, row_bytes,
                                                              width * sizeof(A));
  const auto at = [=](int k) JSEGMENT_LAMBDA { return k && k == K - 1 ? width - N : k * N; };
  V totals[K]{};
  lookahead.template with_hints<Sum, A>([&](Hints hints) JSEGMENT_LAMBDA {
    const int32_t* const later = terms.list + hints.lead;
    Ids previous{};
    for (int64_t i = edges.begin; i < edges.end; ++i) {
      lookahead.expect(hints, data, later[i] * row_bytes);
      const A* row = reinterpret_cast<const A*>(data + terms.list[i] * row_bytes);
      A* total = to + (terms.groups[i] - first) * width;
      const Ids group = splat<Ids>(terms.groups[i]);
      const Ids goes_on = group == std::exchange(previous, group);
      const V weight = splat<V>(kWeighted ? terms.weights[i] : 1);
      // With a fused product, each edge would wait longer for the one before it.
      unrolled<K>([&](int k) JSEGMENT_LAMBDA {
        const V term = load<A, N>(row + at(k));
        totals[k] = (goes_on ? totals[k] : V{}) + (kWeighted ? term * weight : term);
      });
      unrolled<K>([&](int k) JSEGMENT_LAMBDA { store<A, N>(total + at(k), totals[k]); });
    }
  });
}

template <bool kWeighted, class A>
auto loop_for(int64_t width) {
  decltype(ShortRuns<A>::add) loop;
  with_vectors<A, 1, kShortRowBytes / kVectorBytes>(
      width, [&](auto lanes, auto vectors) { loop = add_rows<kWeighted, lanes, vectors, A>; });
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

template <class A>
ShortRuns<A> find_short_runs(const Terms<A>& terms, int64_t width, int64_t groups) {
  const int64_t size = terms.size, span = int64_t{terms.groups[size - 1]} - terms.groups[0] + 1;
  const int64_t longest = short_run(width * sizeof(A), groups);
  if (terms.type != kTypeOf<A> || terms.heads > 1 || terms.probes) return {};
  if (span < 2 || span * longest < size) return {};
  const int runs = count_runs(terms.groups, size);
  if (runs * longest < size) return {};
  if (!terms.consecutive && !all_within(terms.list, size, {0, terms.rows})) return {};
  for (int i = 0; i < size; i += kPiece) terms.expect_lists(i, terms.weights);
  if constexpr (kWeighs<Sum, A>) {
    if (terms.weights) return {loop_for<true, A>(width), runs < span};
  }
  return {loop_for<false, A>(width), runs < span};
}

template ShortRuns<float> find_short_runs(const Terms<float>&, int64_t, int64_t);
template ShortRuns<double> find_short_runs(const Terms<double>&, int64_t, int64_t);
template ShortRuns<int32_t> find_short_runs(const Terms<int32_t>&, int64_t, int64_t);

}  // namespace jsegment
