// Each step is one loop over a few rows. Narrow rows are first copied side by side, so that the
// loop is vectorised whatever their width.
#include "cpu/edges/terms.h"

#include <algorithm>
#include <array>

#include "cpu/vectors/exp.h"

namespace jsegment {
namespace {

constexpr int kStep = 16;  // Elements in one turn of a loop.

alignas(64) constexpr auto kOnes = [] {
  std::array<int32_t, kElements> ones{};
  for (int32_t& one : ones) one = 1;
  return ones;
}();

// A matrix with a row for each edge of a block: dense, or picked from `data` by `list`.
template <class A>
struct View {
  const A* data = nullptr;
  const int32_t* list = nullptr;
  int64_t stride = 0;

  const A* row(int64_t i, int64_t width) const {
    return data + (list ? list[i] * stride : i * width);
  }

  // Bytes from row i to a row that will be needed soon.
  int64_t ahead(int64_t i) const {
    return list ? (int64_t{list[i + kRowsAhead]} - list[i]) * stride * sizeof(A) : kStreamAhead;
  }
};

// The elements of one turn. A mask's are widened first, or the whole loop would get vectors of as
// few bytes as they take.
template <class A>
JSEGMENT_INLINE const A* for_turn(const A* from) {
  return from;
}
JSEGMENT_INLINE Vector<int32_t, kStep> for_turn(const uint8_t* from) {
  prefetch(from, kStreamAhead / 2, 1);
  return (Vector<int32_t, kStep>)zero_extend(load_bits<uint8_t, kStep, kStep>(from));
}

class Steps {
 public:
  Steps(const Job& job, const Block& block) : job_(job), block_(block), width_(job.width) {}

  template <class A>
  View<A> view(Role role, A* buffer) const {
    const Array& array = job_[role];
    const Index rows = role == kTable || role == kProbe ? block_.row : block_.segment;
    if (width_ % kStep == 0 && !rows.consecutive && array.type == kTypeOf<A>) {
      return {array.as<A>(), rows.list, array.stride};
    }
    return {fetch(array, rows, block_.size, width_, buffer)};
  }

  // to = f(inputs...), element by element. `to` may be a dense input.
  template <class A, class F, class First, class... Rest>
  JSEGMENT_INLINE View<A> transform(A* to, F f, View<First> first, View<Rest>... rest) const {
    const auto turn = [f](A* out, int size, const First* x, const auto&... more) JSEGMENT_LAMBDA {
#pragma omp simd
      for (int i = 0; i < size; ++i) out[i] = f(x[i], more[i]...);
    };
    const int64_t rows = block_.size, width = width_;
    if (first.list || (rest.list || ...)) {
      // By value, since for all the compiler knows, a store could change the lists.
      const auto row = [turn, width](A* out, auto... inputs) JSEGMENT_LAMBDA {
        for (int64_t c = 0; c < width; c += kStep) {
          (prefetch(inputs.first + c, inputs.second, kStep * sizeof *inputs.first), ...);
          turn(out + c, kStep, for_turn(inputs.first + c)...);
        }
      };
      for (int64_t i = 0; i < rows; ++i) {
        row(to + i * width, std::pair(first.row(i, width), first.ahead(i)),
            std::pair(rest.row(i, width), rest.ahead(i))...);
      }
      return {to};
    }
    int64_t at = 0;
    for (; at + kStep <= rows * width; at += kStep) {
      prefetch(first.data + at, 2 * kStreamAhead, kStep * sizeof(First));
      turn(to + at, kStep, first.data + at, for_turn(rest.data + at)...);
    }
    turn(to + at, rows * width - at, first.data + at, rest.data + at...);
    return {to};
  }

  template <class A>
  View<A> multiply(A* to, View<A> a, View<A> b) const {
    return transform(to, [](A x, A y) { return x * y; }, a, b);
  }

  // Multiplies each head of each row by its weight.
  template <class A>
  View<A> weigh(Role role, View<A> rows, A* to) const {
    const int64_t span = job_.head_width, width = width_, column = job_.column;
    const int64_t first = column / span, heads = (column + width - 1) / span - first + 1;
    Array weights = job_[role];
    weights.data += first * bytes_of(weights.type);
    Buffer<A> buffer;
    const A* weight = fetch(weights, block_.edge, block_.size, heads, buffer.data);
    if (heads == width) return multiply(to, rows, {weight});

    const auto scale = [&](int i, int64_t head, int64_t begin, auto size) JSEGMENT_LAMBDA {
      const A* from = rows.row(i, width) + begin;
      for_columns<A>(size, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
        prefetch(from + c, rows.ahead(i), 1);
        store<A, lanes>(to + i * width + begin + c,
                        load<A, lanes>(from + c) * weight[i * heads + head]);
      });
    };
    with_width(heads * span == width ? span : 0, [&](auto size) {
      for (int i = 0; i < block_.size; ++i) {
        for (int64_t head = 0; head < heads; ++head) {
          if (size) {
            scale(i, head, head * size, size);
          } else {  // The panel cuts through a head.
            const int64_t begin = std::max<int64_t>(0, (first + head) * span - column);
            scale(i, head, begin, std::min(width, (first + head + 1) * span - column) - begin);
          }
        }
      }
    });
    return {to};
  }

  // The product of the table, the segments and the weights, or null if the job has none of them.
  template <class A>
  View<A> product(A* to) const {
    View<A> value;
    if (job_[kTable] && job_[kSegments]) {
      Buffer<A> buffer;
      value = multiply(to, view(kTable, to), view(kSegments, buffer.data));
    } else if (job_[kTable] || job_[kSegments]) {
      value = view(job_[kTable] ? kTable : kSegments, to);
    }
    return job_[kWeights] ? weigh(kWeights, value, to) : value;
  }

  template <class A>
  View<A> probe(A* to) const {
    return job_[kProbeWeights] ? weigh(kProbeWeights, view(kProbe, to), to) : view(kProbe, to);
  }

  // Each edge's own number, in every column.
  View<int32_t> positions(int32_t* to) const {
    const Index edges = block_.edge;
    if (width_ == 1) {
      const int32_t first = edges.first;
      return transform(to, [=](int32_t i) { return first + i; }, View<int32_t>{edges.list});
    }
    with_width(width_, [&](auto width) {
      for (int i = 0; i < block_.size; ++i) set<int32_t>(to + i * width, edges[i], width);
    });
    return {to};
  }

  // Keeps `value` where the probe, of type P, ties with the center.
  template <class P, class A>
  View<A> where_tied(View<A> value, A otherwise, A* to) const {
    Buffer<P> probes, centers;
    const Tolerance<P> tolerance(job_);
    const auto pick = [=](P x, P center, A kept) {
      if constexpr (std::is_floating_point_v<P>) {
        return tolerance.admits(x, center) ? kept : otherwise;
      } else {
        return x == center ? kept : otherwise;
      }
    };
    return transform(to, pick, probe(probes.data), view(kCenter, centers.data), value);
  }

  template <class A>
  View<A> where_first(View<A> value, A* to) const {
    Buffer<int32_t> edges, firsts;
    const auto pick = [](int32_t edge, int32_t first, A kept) { return edge == first ? kept : 0; };
    return transform(to, pick, positions(edges.data), view(kCenter, firsts.data), value);
  }

  // The factors that are functions of probe - center - offset.
  template <class A>
  View<A> of_deviation(A* to) const {
    Buffer<A> buffer;
    const auto subtract = [](A a, A b) { return a - b; };
    const auto square = [](A a, A b) { return (a - b) * (a - b); };
    const auto exp = [](A a, A b) JSEGMENT_LAMBDA { return exponential(a - b); };
    View<A> x = probe(to);
    if (job_[kOffset] && job_.factor != Factor::kExp) {
      Buffer<A> offsets;
      const View<A> center = view(kCenter, buffer.data), offset = view(kOffset, offsets.data);
      if (job_.factor == Factor::kDeviation)
        return transform(to, [](A a, A b, A c) { return a - b - c; }, x, center, offset);
      return transform(to, [=](A a, A b, A c) { return square(a - b, c); }, x, center, offset);
    }
    if (job_[kOffset]) x = transform(to, subtract, x, view(kCenter, buffer.data));
    const View<A> last = view(job_[kOffset] ? kOffset : kCenter, buffer.data);
    switch (job_.factor) {
      case Factor::kSquare: return transform(to, square, x, last);
      case Factor::kExp: return transform(to, exp, x, last);
      default: return transform(to, subtract, x, last);
    }
  }

  // What the mask leaves out becomes the result's fill, which for a reduction is its identity.
  // It is read as bytes: through `fetch`, which widens them, a sum took up to a third longer.
  template <class A>
  View<A> where_kept(View<A> value, A* to) const {
    const Array& mask = job_[kMask];
    View<uint8_t> kept{mask.as<uint8_t>() + block_.row.first * mask.stride};
    Buffer<uint8_t> buffer;
    if (!block_.row.consecutive || mask.stride != width_) {
      with_bytes(width_, [&](auto bytes) {
        for (int i = 0; i < block_.size; ++i) {
          prefetch(kept.data, block_.row.list[i + kRowsAhead] * mask.stride, bytes);
          std::memcpy(buffer.data + i * bytes, kept.data + block_.row.list[i] * mask.stride, bytes);
        }
      });
      kept = {buffer.data};
    }
    const A fill = Output<A>(job_).fill_value();
    return transform(to, [=](A term, int32_t keep) { return keep ? term : fill; }, value, kept);
  }

  template <class A>
  View<A> terms(A* to) const {
    View<A> value = product(to);
    if constexpr (std::is_floating_point_v<A>) {
      if (job_.factor == Factor::kNone) return value;
      if (job_.factor == Factor::kTie) return where_tied<A>(value, A{0}, to);
      if (job_.factor == Factor::kFirst) return where_first(value, to);
      if (!value.data) return of_deviation(to);
      Buffer<A> buffer;
      return multiply(to, value, of_deviation(buffer.data));
    } else {
      // Integer results: sums of integers, and counts or positions of rows and of ties.
      const bool position = job_.factor == Factor::kPosition;
      if (!value.data) value = position ? positions(to) : View<A>{kOnes.data()};
      if (job_.factor == Factor::kNone) return value;
      const A otherwise = position ? INT32_MAX : 0;
      switch (job_[kCenter].type) {
        case Type::kS32: return where_tied<int32_t>(value, otherwise, to);
        case Type::kF64: return where_tied<double>(value, otherwise, to);
        default: return where_tied<float>(value, otherwise, to);
      }
    }
  }

 private:
  const Job& job_;
  const Block& block_;
  const int64_t width_;
};

}  // namespace

template <class A>
const A* compute_terms(const Job& job, const Block& block, A* to) {
  const Steps steps(job, block);
  const View<A> terms = steps.terms(to);
  if (job[kMask]) return steps.where_kept(terms, to).data;
  return terms.list ? steps.transform(to, [](A x) { return x; }, terms).data : terms.data;
}

template const float* compute_terms(const Job&, const Block&, float*);
template const double* compute_terms(const Job&, const Block&, double*);
template const int32_t* compute_terms(const Job&, const Block&, int32_t*);

}  // namespace jsegment
