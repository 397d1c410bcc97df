// Sums each edge's term over the columns of each head.
#include "cpu/combine.h"
#include "cpu/kernels.h"
#include "cpu/panel.h"
#include "cpu/per_edge.h"
#include "cpu/terms.h"

namespace jsegment {
namespace {

template <class V, size_t... kLane>
JSEGMENT_INLINE V add_pairs(V a, V b, std::index_sequence<kLane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, (2 * kLane)...) +
         __builtin_shufflevector(a, b, (2 * kLane + 1)...);
#else
  const decltype(a < b) even{(2 * kLane)...};
  return __builtin_shuffle(a, b, even) + __builtin_shuffle(a, b, even + 1);
#endif
}

// With kCount = N, lane i is the sum of the lanes of vectors[i]. That takes three operations for
// each vector, where to fold each by itself takes two for each halving.
template <int kCount, int N, class V>
JSEGMENT_INLINE V fold_together(const V* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    return add_pairs(fold_together<kCount / 2, N>(vectors),
                     fold_together<kCount / 2, N>(vectors + kCount / 2),
                     std::make_index_sequence<N>{});
  }
}

// The dot products of each edge's table row and segment row. A head has `before` whole vectors of N
// columns, and a last one that overlaps them and leaves out the lanes that they share. Each count
// may be a constant.
template <class T, int N, class Heads, class Before, class Lines, class A>
__attribute__((noinline)) void dot_vectors(const Job& job, const Block& block, Heads heads,
                                           Before before, Lines lines, A* to) {
  using V = Vector<A, N>;
  const int64_t span = job.head_width, row_bytes = job[kTable].row_bytes();
  const char* table = job[kTable].data + block.row.first * row_bytes;
  const char* segments = job[kSegments].data;
  const int32_t *rows = block.row.list, *ids = block.segment.list;
  // Sorted ids come back to one row, and need no hint.
  const bool scattered = !is_near(ids, block.size);
  const int64_t reach = (job[kIndices] ? job.table_rows : job.edges) + scattered * job.num_segments;
  const Cache for_rows = cache_for_gather(reach * row_bytes, 64 * lines);
  const Cache for_ids = scattered ? for_rows : Cache::kNone;
  const int64_t lead = rows_ahead_of_pair(for_rows, 64 * lines);
  const auto fresh = load<A, N>(Index::from(0).list) >= static_cast<A>((before + 1) * N - span);

  V products[kPanel];  // Of N edges.
  for (int64_t first = 0; first < block.size; first += N) {
    prefetch_list(rows + first);
    prefetch_list(ids + first);
    V* product = products;
    for (int64_t i = first, end = std::min<int64_t>(block.size, first + N); i < end; ++i) {
      prefetch_row(for_rows, table, rows[i + lead] * row_bytes, lines);
      prefetch_row(for_ids, segments, ids[i + lead] * row_bytes, lines);
      const T* x = reinterpret_cast<const T*>(table + rows[i] * row_bytes);
      const T* y = reinterpret_cast<const T*>(segments + ids[i] * row_bytes);
      repeat(heads, [&](int64_t) JSEGMENT_LAMBDA {
        const int64_t last = before == 0 ? 0 : span - N;
        V sum = load<A, N>(x + last) * load<A, N>(y + last);
        if (before != 0) sum = fresh ? sum : 0;
        repeat(before, [&](int64_t k) JSEGMENT_LAMBDA {
          sum += load<A, N>(x + k * N) * load<A, N>(y + k * N);
        });
        *product++ = sum;
        x += span;
        y += span;
      });
    }
    const V* next = products;
    for (; next + N <= product; next += N, to += N) store<A, N>(to, fold_together<N, N>(next));
    if (const int64_t left = product - next) {
      std::fill_n(product, N - left, V{});
      const V sums = fold_together<N, N>(next);
      std::memcpy(to, &sums, left * sizeof(A));
    }
  }
}

template <class T, int N, class A>
bool dot_by_span(const Job& job, const Block& block, A* to) {
  if constexpr (N * sizeof(A) < 16) {
    return false;
  } else {
    if (job.head_width < N) return dot_by_span<T, N / 2>(job, block, to);
    const int64_t heads = job.width / job.head_width, before = (job.head_width - 1) / N;
    const int64_t lines = (job.width * sizeof(T) + 63) / 64;
    if constexpr (std::is_same_v<T, float>) {
      if (heads * (before + 1) <= kUnrolledVectors) {
        with_count<kUnrolledVectors>(heads, [&](auto count) {
          constexpr int kHeads = count, kRoom = kUnrolledVectors / kHeads;
          // A head that is narrower than a register takes one or two shorter vectors.
          constexpr int kMost = N == kLanes<A> ? kRoom : std::min(kRoom, 2);
          with_count<kMost>(before + 1, [&](auto vectors) {
            constexpr int K = vectors, kLines = (kHeads * K * N * sizeof(T) + 63) / 64;
            dot_vectors<T, N>(job, block, Int<kHeads>{}, Int<K - 1>{}, Int<kLines>{}, to);
          });
        });
        return true;
      }
    }
    before == 0 ? dot_vectors<T, N>(job, block, heads, Int<0>{}, lines, to)
                : dot_vectors<T, N>(job, block, heads, before, lines, to);
    return true;
  }
}

// Takes the heads of wide rows a few at a time, so that each pass is unrolled. Returns false unless
// that takes several passes.
bool dot_in_tiles(const Job& job, const Block& block, float* to) {
  const int64_t span = job.head_width, heads = job.width / span;
  int64_t lanes = kLanes<float>;
  while (lanes > span) lanes /= 2;
  const int64_t step = kUnrolledVectors / ((span + lanes - 1) / lanes);
  if (lanes < 4 || step == 0 || step >= heads) return false;
  for (int64_t head = 0; head < heads; head += step) {
    const Job tile = panel(job, head * span, step * span);
    Buffer<float> sums;
    dot_by_span<float, kLanes<float>>(tile, block, sums.data);
    const Array columns{reinterpret_cast<char*>(to + head), heads, Type::kF32, true};
    deposit(columns, Index::from(0), block.size, tile.width / span, sums.data);
  }
  return true;
}

// Returns false unless the terms are plain products of rows that are stored alike.
template <class A>
bool dot_in_registers(const Job& job, const Block& block, A* to) {
  const Type type = job[kTable].type;
  bool done = job[kTable] && job[kSegments] && !job[kWeights] && job.factor == Factor::kNone &&
              type == job[kSegments].type && accumulates_in<A>(type) && job.width <= kPanel;
  if constexpr (std::is_same_v<A, float>) {
    if (done && type == Type::kF32 && dot_in_tiles(job, block, to)) return true;
  }
  if (done)
    with_stored<A>(type, [&](auto stored) {
      done = dot_by_span<decltype(stored), kLanes<A>>(job, block, to);
    });
  return done;
}

// Adds to sums[i] the sum of the i-th stretch of `span` values.
template <class A>
void add_stretches(const A* values, int64_t span, int count, A* sums) {
  constexpr int N = kLanes<A>;
  if (span < N) {
    return with_width(span, [&](auto size) {
      for (int i = 0; i < count; ++i) {
        A sum = 0;
        for (int64_t c = 0; c < size; ++c) sum += values[i * size + c];
        sums[i] += sum;
      }
    });
  }
  const auto lane = load<A, N>(Index::from(0).list);
  for (int i = 0; i < count; ++i, values += span) {
    // The last vector overlaps the one before it, and leaves out the lanes that they share.
    const int64_t whole = (span - 1) / N * N;
    auto sum = lane >= static_cast<A>(whole + N - span) ? load<A, N>(values + span - N) : 0;
    for (int64_t c = 0; c < whole; c += N) sum += load<A, N>(values + c);
    sums[i] += fold_lanes<Sum, A, N>(sum);
  }
}

}  // namespace

template <class A>
void dot_rows(const Job& job, Pool& pool) {
  const int64_t span = job.head_width, heads = job.width / span;
  Job result = job;
  result.width = heads;
  result.arrays[kOut].data += job.column / span * bytes_of(job[kOut].type);
  const Output<A> output(result);
  for_blocks(job, pool, [&](Range edges, const Block& block) {
    output.per_edge(edges, block, [&](const Block& part, A* to) {
      if constexpr (std::is_floating_point_v<A>) {
        if (dot_in_registers(job, part, to)) return to;
      }
      std::fill_n(to, part.size * heads, 0);
      // Only a single head can be wider than a panel.
      for (int64_t column = 0; column < job.width; column += kPanel) {
        const Job columns = panel(job, column, kPanel);
        A* sums = to;
        part.split(rows_in_buffer(columns.width), [&](const Block& rows) {
          Buffer<A> buffer;
          add_stretches(compute_terms(columns, rows, buffer.data), columns.width / heads,
                        rows.size * heads, sums);
          sums += rows.size * heads;
        });
      }
      return to;
    });
  });
}

template void dot_rows<float>(const Job&, Pool&);
template void dot_rows<double>(const Job&, Pool&);
template void dot_rows<int32_t>(const Job&, Pool&);

}  // namespace jsegment
