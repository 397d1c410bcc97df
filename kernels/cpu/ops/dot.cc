// Sums each edge's term over the columns of each head.
#include "cpu/edges/panel.h"
#include "cpu/edges/per_edge.h"
#include "cpu/edges/terms.h"
#include "cpu/ops/ops.h"
#include "cpu/vectors/combine.h"
#include "cpu/vectors/folds.h"

namespace jsegment {
namespace {

// Some columns of a head count as a head.
Job as_heads(Job columns) {
  columns.head_width = std::min(columns.head_width, columns.width);
  return columns;
}

// Whether several heads fill each vector of a row exactly.
template <class A>
bool shares_vectors(const Job& job) {
  return std::is_same_v<A, float> && job[kTable].type == Type::kF32 && job.head_width > 1 &&
         job.head_width < kLanes<A> && kLanes<A> % job.head_width == 0 &&
         job.width % kLanes<A> == 0;
}

// Whether a vector's worth of edges is multiplied with no loop, and the products stay in registers.
template <class T, class Heads, class Lines>
constexpr bool kUnrollsEdges = false;
template <int kLines>
constexpr bool kUnrollsEdges<float, Int<1>, Int<kLines>> =
    kSpecialises && 64 * kLines <= kUnrolledRowBytes;

// The dot products of each edge's table row and segment row. A head has `before` whole vectors of N
// columns, and a last one that overlaps them and leaves out the lanes that they share. Each count
// may be a constant. A kMasked head is narrower than its one vector. Heads that share a vector
// count as one, until its lanes are added.
template <class T, int N, bool kMasked = false, class Heads, class Before, class Lines, class A>
__attribute__((noinline)) void dot_vectors(const Job& job, const Block& block, Heads heads,
                                           Before before, Lines lines, A* to) {
  using V = Register<A, N>;
  constexpr int M = kHeld<A, N>;
  constexpr bool kMayShare = std::is_same_v<T, float> && N == kLanes<A>;
  const bool shared = kMayShare && before == 0 && job.head_width < N;
  const int64_t span = shared ? N : job.head_width, row_bytes = job[kTable].row_bytes();
  const int64_t segment_bytes = job[kSegments].row_bytes();
  const char* table = job[kTable].data + block.row.first * row_bytes;
  const char* segments = job[kSegments].data;
  const int32_t *rows = block.row.list, *ids = block.segment.list;
  // Sorted ids come back to one row, and need only a hint now and then.
  const bool scattered = !is_near(ids, block.size);
  const int64_t reach = (job[kIndices] ? job.table_rows : job.edges) + scattered * job.num_segments;
  const int64_t lead = std::min(rows_ahead_in(reach * row_bytes, 64 * lines), 2 * kRowsAhead);
  const auto expect = [&](int64_t first, auto count) JSEGMENT_LAMBDA {
    if (!lead) return;
    repeat(count, [&](int k) JSEGMENT_LAMBDA {
      prefetch_row(table, rows[first + k + lead] * row_bytes, lines);
    });
    if (!scattered) return;
    repeat(count, [&](int k) JSEGMENT_LAMBDA {
      prefetch_row(segments, ids[first + k + lead] * segment_bytes, lines);
    });
  };
  const auto fresh = load<A, N>(Index::from(0).list) >= static_cast<A>((before + 1) * N - span);
  const auto read = [=](const T* from) JSEGMENT_LAMBDA {
    if constexpr (kMasked) return load_masked<N>(from, (1 << span) - 1);
    return load<A, N>(from);
  };

  // Gives each head of edge i a vector, whose lanes add up to its dot product.
  const auto multiply = [&](int64_t i, V*& product) JSEGMENT_LAMBDA {
    const T* x = reinterpret_cast<const T*>(table + rows[i] * row_bytes);
    const T* y = reinterpret_cast<const T*>(segments + ids[i] * segment_bytes);
    repeat(heads, [&](int64_t) JSEGMENT_LAMBDA {
      const int64_t last = before == 0 ? 0 : span - N;
      V sum = read(x + last) * read(y + last);
      if (before != 0) sum = fresh ? sum : 0;
      repeat(before, [&](int64_t k) JSEGMENT_LAMBDA {
        sum = add_product(sum, load<A, N>(x + k * N), load<A, N>(y + k * N));
      });
      *product++ = sum;
      x += span;
      y += span;
    });
  };

  V products[kPanel];  // Of M edges.
  for (int64_t first = 0; first < block.size; first += M) {
    prefetch_list(rows + first);
    prefetch_list(ids + first);
    if (!scattered) prefetch(segments, ids[first + 2 * kRowsAhead] * segment_bytes, 64 * lines + 1);
    if constexpr (kUnrollsEdges<T, Heads, Lines>) {
      if (first + M <= block.size && !shared) {
        expect(first, Int<M>{});
        V held[M], *product = held;
        unrolled<M>([&](int k) JSEGMENT_LAMBDA { multiply(first + k, product); });
        store<A, M>(to, fold_together<M, M>(held));
        to += M;
        continue;
      }
    }
    V* product = products;
    for (int64_t i = first, end = std::min<int64_t>(block.size, first + M); i < end; ++i) {
      expect(i, Int<1>{});
      multiply(i, product);
    }
    if constexpr (kMayShare) {
      if (shared) {
        to = fold_heads(products, product - products, job.head_width, to);
        continue;
      }
    }
    const V* next = products;
    for (; next + M <= product; next += M, to += M) store<A, M>(to, fold_together<M, M>(next));
    if (const int64_t left = product - next) {
      std::fill_n(product, M - left, V{});
      const V sums = fold_together<M, M>(next);
      std::memcpy(to, &sums, left * sizeof(A));
    }
  }
}

// The most vectors in each of so many heads for which there is an unrolled loop. A head that is
// narrower than a register takes one or two shorter vectors.
template <class T, class A>
constexpr int most_unrolled(int heads, int lanes) {
  if (!kSpecialises || !std::is_same_v<A, float> || ((kIsHalf<T> || lanes == 2) && heads > 1))
    return 0;
  if (lanes < kLanes<A>) return std::min(kUnrolledVectors / heads, 2);
  return heads == 1 ? 2 * kUnrolledVectors : kUnrolledVectors / heads;
}

template <class T, int N, class A>
void dot_by_span(const Job& job, const Block& block, A* to) {
  if constexpr (kHasMasks && std::is_same_v<T, float> && (N == 4 || N == 8)) {
    if (job.head_width == job.width && job.width > N / 2 && job.width < N)
      return dot_vectors<T, N, true>(job, block, Int<1>{}, Int<0>{}, Int<1>{}, to);
  }
  if constexpr (N > 2) {
    if (job.head_width < N && !shares_vectors<A>(job)) return dot_by_span<T, N / 2>(job, block, to);
  }
  const int64_t span = shares_vectors<A>(job) ? N : job.head_width;
  const int heads = job.width / span, before = (span - 1) / N;
  if (before < most_unrolled<T, A>(heads, N)) {
    return with_count<kUnrolledVectors>(heads, [&](auto count) {
      constexpr int kHeads = count, kMost = most_unrolled<T, A>(kHeads, N);
      if constexpr (kMost > 0) {
        with_count<kMost>(before + 1, [&](auto vectors) {
          constexpr int K = vectors, kLines = (kHeads * K * N * sizeof(T) + 63) / 64;
          dot_vectors<T, N>(job, block, Int<kHeads>{}, Int<K - 1>{}, Int<kLines>{}, to);
        });
      }
    });
  }
  const int64_t lines = (job.width * sizeof(T) + 63) / 64;
  before == 0 ? dot_vectors<T, N>(job, block, int64_t{heads}, Int<0>{}, lines, to)
              : dot_vectors<T, N>(job, block, int64_t{heads}, int64_t{before}, lines, to);
}

// Takes a lone head in as many passes as it needs for each to be unrolled.
template <class T, class A>
void dot_one_head(const Job& job, const Block& block, A* to) {
  constexpr int N = kLanes<A>;
  const Tiles tiles = Tiles::of_at_most(2 * kUnrolledVectors, N, job.width);
  if (tiles.count == 1) return dot_by_span<T, N>(job, block, to);
  double totals[kBlock] = {};
  for (int64_t i = 0; i < tiles.count; ++i) {
    dot_by_span<T, N>(as_heads(panel(job, tiles[i].begin, tiles[i].size())), block, to);
#pragma omp simd
    for (int64_t edge = 0; edge < block.size; ++edge) totals[edge] += to[edge];
  }
  std::copy_n(totals, block.size, to);
}

// Takes heads a few at a time, likewise.
template <class T, class A>
void dot_heads(const Job& job, const Block& block, A* to) {
  const int64_t span = job.head_width, heads = job.width / span;
  int lanes = kLanes<A>;
  while (lanes > span) lanes /= 2;
  const int64_t vectors = (span + lanes - 1) / lanes;
  // Other types have no unrolled loop for several heads, so only long ones gain.
  const int64_t step = shares_vectors<A>(job)     ? kUnrolledVectors * kLanes<A> / span
                       : std::is_same_v<T, float> ? std::max<int64_t>(1, kUnrolledVectors / vectors)
                       : vectors >= kUnrolledVectors / 2 ? 1
                                                         : heads;
  const auto dot = [&](const Job& tile, A* sums) {
    tile.width == span ? dot_one_head<T>(tile, block, sums)
                       : dot_by_span<T, kLanes<A>>(tile, block, sums);
  };
  if (step >= heads) return dot(job, to);
  for (int64_t head = 0; head < heads; head += step) {
    const Job tile = panel(job, head * span, step * span);
    Buffer<A> sums;
    dot(tile, sums.data);
    const Array columns{reinterpret_cast<char*>(to + head), heads, kTypeOf<A>, true};
    deposit(columns, Index::from(0), block.size, tile.width / span, sums.data);
  }
}

// Whether the terms are plain products of rows that are stored alike, with a vector in each head.
// A lone head may have half of one, and several may share one.
template <class A>
bool fits_vectors(const Job& job) {
  const Type type = job[kTable].type;
  return job[kTable] && job[kSegments] && !job[kWeights] && !job.has_factor() &&
         type == job[kSegments].type && accumulates_in<A>(type) &&
         (job.head_width == job.width ? job.width > 1
                                      : job.head_width * sizeof(A) >= 16 || shares_vectors<A>(job));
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

template <class A>
void dot_block(const Job& job, const Block& block, A* to) {
  if constexpr (std::is_floating_point_v<A>) {
    if (fits_vectors<A>(job)) {
      return with_stored<A>(job[kTable].type,
                            [&](auto stored) { dot_heads<decltype(stored)>(job, block, to); });
    }
  }
  const int64_t heads = job.width / job.head_width;
  std::fill_n(to, block.size * heads, 0);
  // Only a single head can be wider than a panel.
  for (int64_t column = 0; column < job.width; column += kPanel) {
    const Job columns = panel(job, column, kPanel);
    A* sums = to;
    block.split(rows_in_buffer(columns.width), [&](const Block& rows) {
      Buffer<A> buffer;
      add_stretches(compute_terms(columns, rows, buffer.data), columns.width / heads,
                    rows.size * heads, sums);
      sums += rows.size * heads;
    });
  }
}

}  // namespace

template <class A>
void dot_rows(const Job& columns, Pool& pool) {
  const Job job = as_heads(columns);
  Job result = job;
  result.width = job.width / job.head_width;
  result.arrays[kOut].data += job.column / columns.head_width * bytes_of(job[kOut].type);
  const Output<A> output(result);
  for_blocks(job, pool, [&](Range edges, const Block& block) {
    if (job.column % columns.head_width == 0) {
      return output.per_edge(edges, block, [&](const Block& part, A* to) {
        dot_block(job, part, to);
        return to;
      });
    }
    if (!block.size) return;
    Buffer<A> sums, buffer;
    dot_block(job, block, sums.data);
    const A* earlier = fetch(result[kOut], block.edge, block.size, 1, buffer.data);
#pragma omp simd
    for (int i = 0; i < block.size; ++i) sums.data[i] += earlier[i];
    deposit(result[kOut], block.edge, block.size, 1, sums.data);
  });
}

template void dot_rows<float>(const Job&, Pool&);
template void dot_rows<double>(const Job&, Pool&);
template void dot_rows<int32_t>(const Job&, Pool&);

}  // namespace jsegment
