// Gives both gradients of a weighted gather in one pass. Each needs the same row of the cotangent
// at each edge, and to wait for that is most of their time.
#include <utility>

#include "cpu/loops/held_row.h"
#include "cpu/reductions/cursor.h"
#include "cpu/reductions/reductions.h"

namespace jsegment {
namespace {

constexpr int N = kLanes<float>;

// Sums a tile as sweep_tile does, and writes its heads' products with their groups' rows of
// `table`. Its edges are known to be in range.
template <class Held>
__attribute__((noinline)) void sweep_held(Held held, const Terms<float> terms,
                                          const Sweep<float> sweep, const Range tile,
                                          const Array table, float* dots) {
  constexpr int K = Held::kVectors, H = Held::kHeads, kBytes = K * kVectorBytes;
  const char* const data = static_cast<const char*>(terms.data) + tile.begin * sizeof(float);
  const int64_t row_bytes = terms.stride * sizeof(float), size = terms.size;
  const Lookahead<kBytes, kVectorBytes> lookahead(terms, row_bytes, tile.size() * sizeof(float));
  const Hints hints = lookahead.always();
  const int32_t* const later = terms.list + hints.lead;
  const float* weights = terms.weights + tile.begin / terms.head_width;
  Products products(dots);
  Floats *next = products.begin(), earlier[K] = {};
  const auto end_run = [&](float* to) JSEGMENT_LAMBDA {
    unrolled<K>([&](int k) JSEGMENT_LAMBDA {
      store<float, N>(to + tile.begin + held.column(k), std::exchange(earlier[k], Floats{}));
    });
  };

  float* to = sweep.first;
  int64_t i = 0, count = 1;
  for (int32_t group = terms.groups[0];;) {
    const int64_t end = std::min(size, i + Held::kLongestPiece);
    const float* const own = table.as<float>() + tile.begin;
    prefetch(own, terms.groups[i + 2 * kRowsAhead] * table.row_bytes(), kBytes + 1);
    held.hold(own + group * table.stride);
    Floats piece[K] = {};
    do {
      lookahead.expect(hints, data, later[i] * row_bytes);
      if constexpr (H > 1) prefetch_list(weights);
      held.multiply(reinterpret_cast<const float*>(data + terms.list[i] * row_bytes), next,
                    [&](int k, Floats row) JSEGMENT_LAMBDA {
                      piece[k] = add_product(piece[k], splat<Floats>(weights[k / (K / H)]), row);
                    });
      next += H;
      weights += terms.heads;
    } while (++i < end && terms.groups[i] == group);
    unrolled<K>([&](int k) JSEGMENT_LAMBDA { earlier[k] += piece[k]; });
    next = products.fold_many(next);
    for (const int64_t at : {i, i + kPiece}) terms.expect_lists(at, H == 1);
    if (i < size && terms.groups[i] == group) continue;
    if (!sweep.has_next_run(terms, i, count, group)) break;
    end_run(to);
    group = terms.groups[i];
    to = sweep.start_run(terms, i, count++);
    prefetch(to + tile.begin, kRowsAhead / 2 * sweep.width * sizeof(float), kBytes);
  }
  end_run(sweep.last);
  sweep.end(i, count);
  products.fold_all(next);
}

// Calls body(tile, columns in each of its heads) for tiles that a HeldRow takes.
template <class Body>
void for_tiles(int64_t width, int64_t head_width, const Body& body) {
  if (const int64_t most = kUnrolledVectors * N / head_width; most > 1) {
    const Tiles tiles = Tiles::of_at_most(most, head_width, width);
    for (int64_t i = 0; i < tiles.count; ++i) body(tiles[i], head_width);
    return;
  }
  const Tiles tiles = Tiles::of_at_most(kLoneVectors, N, head_width);
  for (int64_t head = 0; head < width; head += head_width) {
    for (int64_t i = 0; i < tiles.count; ++i)
      body(Range{head + tiles[i].begin, head + tiles[i].end}, tiles[i].size());
  }
}

// Adds `heads` values for each of some edges to their rows, of `stride` values.
void add_to_edges(float* to, int64_t stride, Index edges, int size, int heads, const float* from) {
  if (edges.consecutive && heads == stride) {
    to += edges.first * stride;
#pragma omp simd
    for (int i = 0; i < size * heads; ++i) to[i] += from[i];
    return;
  }
  with_count<kUnrolledVectors>(heads, [&](auto count) {
    for (int i = 0; i < size; ++i, from += count)
      repeat(count, [&](int head) JSEGMENT_LAMBDA { to[edges[i] * stride + head] += from[head]; });
  });
}

bool feed_pair(const Job& columns, const Job& dots, Range edges, Cursor<Sum, float>& cursor) {
  const Array table = panel(dots, columns.column, columns.width)[kTable];
  float* const out = dots[kOut].as<float>();
  const int64_t heads = dots[kOut].stride;
  EdgeReader reader(columns);
  TermReader<float> source(columns);
  for (int64_t position = edges.begin; position < edges.end; position += kBlock) {
    const int64_t end = std::min(edges.end, position + kBlock);
    if (columns.column == 0) set(out + position * heads, 0.f, (end - position) * heads);
    const Block block = reader.read(position, end);
    int done = 0;
    const auto loop = [&](const Terms<float>& terms, const Sweep<float>& sweep) {
      sweep.start_run(terms, 0, 0);
      for_tiles(sweep.width, terms.head_width, [&](Range tile, int64_t span) {
        float products[kBlock * kUnrolledVectors];
        with_held_row(tile.size(), span,
                      [&](auto held) { sweep_held(held, terms, sweep, tile, table, products); });
        add_to_edges(out + (columns.column + tile.begin) / dots.head_width, heads,
                     block.edge.after(done), sweep.runs.start[sweep.runs.count], tile.size() / span,
                     products);
      });
      done += sweep.runs.start[sweep.runs.count];
    };
    int offered = 0;
    source.for_parts(block, [&](const Terms<float>& terms) {
      if (done == offered) cursor.sweep(terms, loop);
      offered += terms.size;
    });
    if (done < block.size) return false;
  }
  return true;
}

}  // namespace

bool sweep_pair(const Job& sums, const Job& dots, Pool& pool) {
  return sum_sorted(sums, pool, [&](const Job& columns, Range edges, Cursor<Sum, float>& cursor) {
    return feed_pair(columns, dots, edges, cursor);
  });
}

}  // namespace jsegment
