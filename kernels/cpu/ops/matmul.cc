// Each product is cut into tiles whose totals stay in registers. The right operand is first copied
// into a panel that stays in the first cache, and the rows are read where they lie.
#include "cpu/ops/matmul.h"

#include <stdexcept>
#include <vector>

#include "cpu/edges/rows.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

// A tile's totals, a row of the panel and one factor fill the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;
constexpr int kPanelDepth = 256 / kTileVectors;  // A panel then takes at most half of L1.

// Up to kPanelDepth rows of up to kColumns columns, padded with zeros to whole vectors.
template <class A>
struct Panel {
  static constexpr int kColumns = kTileVectors * kLanes<A>;
  alignas(64) A data[kPanelDepth * kColumns];
  int depth, columns, stride;

  void shape(int64_t rows, int64_t width) {
    depth = std::min<int64_t>(rows, kPanelDepth);
    columns = std::min<int64_t>(width, kColumns);
    stride = (columns + kLanes<A> - 1) / kLanes<A> * kLanes<A>;
    if (stride != columns) std::fill_n(data, depth * stride, 0);
  }

  template <class Row>
  void copy(const Row& row) {
    for (int k = 0; k < depth; ++k) {
      const A* from = row(k);
      for_columns<A>(columns, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
        prefetch(from + c, kColumns * sizeof(A), 1);
        store<A, lanes>(data + k * stride + c, load<A, lanes>(from + c));
      });
    }
  }

  void copy_transposed(const A* from, int64_t step) {
    for (int c = 0; c < columns; ++c) {
      for (int k = 0; k < depth; ++k) data[k * stride + c] = from[c * step + k];
    }
  }
};

// to[r][c] gets, or with `adds` gains, the sum over k of from[r][k * step] * panel[k][c].
template <int R, int K, class A>
void multiply_tile(const A* const* from, int64_t step, const Panel<A>& panel, A* const* to,
                   bool adds) {
  constexpr int N = kLanes<A>;
  using V = Vector<A, N>;
  V sums[R * K];
  unrolled<R * K>([&](int i) JSEGMENT_LAMBDA { sums[i] = V{}; });
  const A* row = panel.data;
  for (int64_t k = panel.depth, at = 0; k > 0; --k, at += step, row += K * N) {
    V columns[K];
    unrolled<K>([&](int v) JSEGMENT_LAMBDA { columns[v] = load<A, N>(row + v * N); });
    unrolled<R>([&](int r) JSEGMENT_LAMBDA {
      const A x = from[r][at];
      unrolled<K>([&](int v) JSEGMENT_LAMBDA {
        sums[r * K + v] = add_product(sums[r * K + v], splat<V>(x), columns[v]);
      });
    });
  }
  alignas(64) A totals[R * K * N];
  unrolled<R * K>([&](int i) JSEGMENT_LAMBDA { store<A, N>(totals + i * N, sums[i]); });
  for (int r = 0; r < R; ++r) {
    for_columns<A>(panel.columns, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
      const auto total = load<A, lanes>(totals + r * K * N + c);
      store<A, lanes>(to[r] + c, adds ? total + load<A, lanes>(to[r] + c) : total);
    });
  }
}

template <int K = kTileVectors, class A, class From, class To>
void multiply_panel(int64_t rows, const From& from, int64_t step, const Panel<A>& panel,
                    const To& to, bool adds) {
  if constexpr (K > 1) {
    if (panel.stride < K * kLanes<A>)
      return multiply_panel<K - 1>(rows, from, step, panel, to, adds);
  }
  int64_t done = 0;
  const auto tiles = [&](auto height) {
    for (; done + height <= rows; done += height) {
      const A* inputs[height];
      A* outputs[height];
      for (int r = 0; r < height; ++r) {
        inputs[r] = from(done + r);
        outputs[r] = to(done + r);
        prefetch(outputs[r], 0, panel.columns * sizeof(A));
        if (step == 1 && done + height + r < rows)
          prefetch(from(done + height + r), 0, panel.depth * sizeof(A));
      }
      multiply_tile<height, K>(inputs, step, panel, outputs, adds);
    }
  };
  tiles(Int<kTileRows>{});
  tiles(Int<2>{});
  tiles(Int<1>{});
}

// Some rows of one segment, or for its matrix, all its rows and some rows of that.
struct Task {
  int64_t segment;
  Range listed, of_matrix;
};

// Rows of `depth` columns become rows of `width`.
template <class A>
void map_listed(const Product& p, const Task& task) {
  const bool forward = p.gives == Part::kResults;
  const int64_t depth = forward ? p.depth : p.width, width = forward ? p.width : p.depth;
  const A* in = reinterpret_cast<A*>(forward ? p.rows : p.results);
  A* out = reinterpret_cast<A*>(forward ? p.results : p.rows);
  const A* matrix = reinterpret_cast<A*>(p.matrices) + task.segment * depth * width;
  const int32_t* list = p.order + task.listed.begin;
  Panel<A> panel;
  for (int64_t k = 0; k < depth; k += kPanelDepth) {
    for (int64_t c = 0; c < width; c += panel.kColumns) {
      panel.shape(depth - k, width - c);
      if (forward) {
        panel.copy([&](int i) { return matrix + (k + i) * width + c; });
      } else {
        panel.copy_transposed(matrix + c * depth + k, depth);
      }
      multiply_panel(
          task.listed.size(), [&](int64_t i) { return in + list[i] * depth + k; }, 1, panel,
          [&](int64_t i) { return out + list[i] * width + c; }, k > 0);
    }
  }
}

template <class A>
void sum_outer_products(const Product& p, const Task& task) {
  const A *rows = reinterpret_cast<A*>(p.rows), *results = reinterpret_cast<A*>(p.results);
  const Range own = task.of_matrix;
  A* out = reinterpret_cast<A*>(p.matrices) + (task.segment * p.depth + own.begin) * p.width;
  if (task.listed.size() == 0) std::fill_n(out, own.size() * p.width, 0);
  Panel<A> left, right;
  for (int64_t at = task.listed.begin; at < task.listed.end; at += kPanelDepth) {
    const int32_t* list = p.order + at;
    left.shape(task.listed.end - at, own.size());
    left.copy([&](int i) { return rows + list[i] * p.depth + own.begin; });
    for (int64_t c = 0; c < p.width; c += right.kColumns) {
      right.shape(left.depth, p.width - c);
      right.copy([&](int i) { return results + list[i] * p.width + c; });
      multiply_panel(
          own.size(), [&](int64_t i) { return left.data + i; }, left.stride, right,
          [&](int64_t i) { return out + i * p.width + c; }, at > task.listed.begin);
    }
  }
}

// A `Segments` can be made by hand, so its arrays are not trusted.
void check_grouping(const Product& p) {
  std::vector<bool> seen(p.size);
  int64_t total = 0;
  bool sound = true;
  for (int64_t segment = 0; segment < p.segments; ++segment) {
    sound &= p.counts[segment] >= 0;
    total += p.counts[segment];
  }
  for (int64_t i = 0; sound && i < p.size; ++i) {
    sound = p.order[i] >= 0 && p.order[i] < p.size && !seen[p.order[i]];
    if (sound) seen[p.order[i]] = true;
  }
  if (!sound || total > p.size)
    throw std::invalid_argument("segment_matmul got a Segments whose order is not a sort");
}

template <class A>
void multiply_as(const Product& p, Pool& pool) {
  const bool outer = p.gives == Part::kMatrices;
  std::vector<Task> tasks;
  int64_t begin = 0;
  for (int64_t segment = 0; segment < p.segments; begin += p.counts[segment++]) {
    const int64_t end = begin + p.counts[segment];
    for (int64_t d = 0; outer && d < p.depth; d += Panel<A>::kColumns) {
      tasks.push_back({segment, {begin, end}, {d, std::min(p.depth, d + Panel<A>::kColumns)}});
    }
    for (int64_t at = begin; !outer && at < end; at += kProductRows) {
      tasks.push_back({segment, {at, std::min(end, at + kProductRows)}, {}});
    }
  }
  if (!outer) {
    const int64_t width = p.gives == Part::kResults ? p.width : p.depth;
    A* out = reinterpret_cast<A*>(p.gives == Part::kResults ? p.results : p.rows);
    prefer_huge_pages(out, p.size * width * sizeof(A));
    for (int64_t i = begin; i < p.size; ++i) std::fill_n(out + p.order[i] * width, width, 0);
  }
  const int64_t count = tasks.size();
  const double elements = 1.0 * (p.size + p.segments) * p.depth * p.width / kLanes<A>;
  pool.for_ranges(count, count * std::min(1.0, kTaskElements / elements) + 1,
                  [&](int64_t i, int64_t end) {
                    for (; i < end; ++i)
                      outer ? sum_outer_products<A>(p, tasks[i]) : map_listed<A>(p, tasks[i]);
                  });
}

}  // namespace

void multiply(const Product& product, Pool& pool) {
  check_grouping(product);
  product.type == Type::kF64 ? multiply_as<double>(product, pool)
                             : multiply_as<float>(product, pool);
}

}  // namespace jsegment
