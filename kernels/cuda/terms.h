// Reads a team's edges and computes their terms. Ids, indices and orders are distrusted here, and
// nowhere else: every number in an Edges is safe to address memory with.
#pragma once

#include "cuda/work.h"

namespace jsegment::cuda {

// Padding is read like any edge and dropped afterwards, so that no load waits for a branch.
struct Edges {
  bool run;  // They are consecutive and aligned, so a number for each is one vector.
  uint32_t edge[kMost], row[kMost], segment[kMost];
  int32_t group[kMost];  // -1 for padding.
};

// What one thread holds of a step.
template <class T>
struct Step {
  int32_t group[kMost];  // -1 for padding, whose values may be anything.
  int32_t count[kMost];
  T values[kMost][kMost];
};

JSEGMENT_DEVICE void read_indices(const Example& example, Role role, const Edges& edges, int rows,
                                  uint32_t* indices) {
  const char* array = example.arrays[role];
  const Type type = config().types[role];
  if (edges.run) return load_indices(array, type, edges.edge[0], rows, indices);
  JSEGMENT_EACH(i, rows) load_indices(array, type, edges.edge[i], 1, indices + i);
}

// The edges from position `first` on, through the sort if there is one and `in_order` asks for it.
// `whole` promises that they all exist.
JSEGMENT_DEVICE Edges read_edges(const Example& example, int rows, uint32_t first, bool in_order,
                                 bool whole) {
  const Arguments& call = example.call;
  Edges edges;
  bool live[kMost];
  const auto admit = [&](uint32_t* numbers, uint32_t bound) {
    JSEGMENT_EACH(i, rows) {
      live[i] &= numbers[i] < bound;
      if (numbers[i] >= bound) numbers[i] = 0;
    }
  };
  edges.run = whole && config().runs_aligned;
  JSEGMENT_EACH(i, rows) edges.edge[i] = first + i, live[i] = true;
  if (!whole) admit(edges.edge, call.edges);

  const Role order = config().by_ids ? kIdsOrder : kIndicesOrder;
  if (in_order && config().has(order)) {
    read_indices(example, order, edges, rows, edges.edge);
    admit(edges.edge, call.edges);
    edges.run = false;
  }
  read_indices(example, kIds, edges, rows, edges.segment);
  if (config().has(kIndices)) {
    read_indices(example, kIndices, edges, rows, edges.row);
    admit(edges.row, call.table_rows);
  } else {
    JSEGMENT_EACH(i, rows) edges.row[i] = edges.edge[i];
  }
  admit(edges.segment, call.num_segments);
  JSEGMENT_EACH(i, rows) {
    edges.group[i] = live[i] ? int32_t(config().by_ids ? edges.segment[i] : edges.row[i]) : -1;
  }
  return edges;
}

// Computes one thread's columns of the terms of some edges.
class Terms {
 public:
  JSEGMENT_DEVICE Terms(const Example& example, Shape shape, const Edges& edges, uint32_t column)
      : example_(example), shape_(shape), edges_(edges), column_(column) {}

  JSEGMENT_DEVICE void compute(Total (*terms)[kMost]) const {
    each([&](int i, int c) { terms[i][c] = 1; });
    multiply(kTable, terms);
    multiply(kSegments, terms);
    multiply(kWeights, terms);
    if (config().factor == Factor::kFirst) {
      int32_t chosen[kMost][kMost];
      fetch(kCenter, chosen);
      each([&](int i, int c) {
        if (chosen[i][c] != int32_t(edges_.edge[i])) terms[i][c] = 0;
      });
    }
    if (!config().probes()) return;

    Probe x[kMost][kMost], center[kMost][kMost], offset[kMost][kMost];
    fetch(kProbe, x);
    multiply(kProbeWeights, x);
    fetch(kCenter, center);
    if (config().has(kOffset)) fetch(kOffset, offset);
    each([&](int i, int c) {
      Total& term = terms[i][c];
      if (config().factor == Factor::kTie) {
        term = ties(x[i][c], center[i][c]) ? term : 0;
      } else if (config().factor == Factor::kPosition) {
        term = ties(x[i][c], center[i][c]) ? int32_t(edges_.edge[i]) : kLargestInt;
      } else {
        Probe deviation = x[i][c] - center[i][c];
        if (config().has(kOffset)) deviation -= offset[i][c];
        if (config().factor == Factor::kSquare) deviation *= deviation;
        if (config().factor == Factor::kExp) deviation = exponential(deviation);
        term *= Total(deviation);
      }
    });
  }

 private:
  template <class Body>
  JSEGMENT_DEVICE void each(const Body& body) const {
    JSEGMENT_EACH(i, shape_.rows) { JSEGMENT_EACH(c, shape_.columns) body(i, c); }
  }

  JSEGMENT_DEVICE bool ties(Probe x, Probe center) const {
    if (kProbeType == Type::kS32) return x == center;
    const Probe gap = x - center, size = center < 0 ? -center : center;
    Probe tolerance = example_.call.tolerance;
    if (example_.call.shrinks && size < 1) tolerance *= size;
    return (x == center) | ((x != x) & (center != center)) |
           ((tolerance > 0) & (gap <= tolerance) & (-gap <= tolerance));
  }

  template <class T>
  JSEGMENT_DEVICE void fetch(Role role, T (*values)[kMost]) const {
    const char* array = example_.arrays[role];
    const Type type = config().types[role];
    const bool weights = role == kWeights || role == kProbeWeights;
    const bool table = role == kTable || role == kProbe;
    T singles[kMost];
    if (config().scalar && edges_.run && (weights || (table && !config().has(kIndices)))) {
      load(array, type, edges_.edge[0], shape_.rows, singles);
    } else if (weights && !config().weight_per_column) {
      const uint32_t heads = example_.call.heads, head = column_ / example_.call.head_width;
      JSEGMENT_EACH(i, shape_.rows) {
        load(array, type, uint64_t(edges_.edge[i]) * heads + head, 1, singles + i);
      }
    } else {
      JSEGMENT_EACH(i, shape_.rows) {
        const uint32_t row = weights ? edges_.edge[i] : table ? edges_.row[i] : edges_.segment[i];
        load(array, type, example_.at(row, column_), shape_.columns, values[i]);
      }
      return;
    }
    each([&](int i, int c) { values[i][c] = singles[i]; });
  }

  template <class T>
  JSEGMENT_DEVICE void multiply(Role role, T (*products)[kMost]) const {
    if (!config().has(role)) return;
    T values[kMost][kMost];
    fetch(role, values);
    each([&](int i, int c) { products[i][c] = times(products[i][c], values[i][c]); });
  }

  const Example& example_;
  const Shape shape_;
  const Edges& edges_;
  const uint32_t column_;
};

// A thread's part of the step that starts at `position`.
JSEGMENT_DEVICE Step<Total> read_step(const Example& example, Shape shape, const Seat& seat,
                                      uint32_t position, bool in_order) {
  Step<Total> step;
  const auto read = [&](bool whole) {
    const uint32_t first = position + seat.team * shape.rows;
    const Edges edges = read_edges(example, shape.rows, first, in_order, whole);
    Terms(example, shape, edges, seat.column).compute(step.values);
    JSEGMENT_EACH(i, shape.rows) step.group[i] = edges.group[i], step.count[i] = 1;
  };
  // One branch around all the loads lets them be in flight together.
  if (position + shape.step() <= example.call.edges) {
    read(true);
  } else {
    read(false);
  }
  return step;
}

}  // namespace jsegment::cuda
