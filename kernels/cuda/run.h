// A thread's columns of the total of some edges of one group.
#pragma once

#include "cuda/terms.h"

namespace jsegment::cuda {

// Which Shape a kernel has. A member would hide the bounds of its loops until too late to unroll.
using Pass = Shape Config::*;

template <class T, Pass kPass = &Config::main>
struct Run {
  int32_t count;
  T values[kMost];

  JSEGMENT_DEVICE static int columns() { return (config().*kPass).columns; }

  JSEGMENT_DEVICE Run() : count(0) { JSEGMENT_EACH(c, columns()) values[c] = identity<T>(); }

  template <class U>
  JSEGMENT_DEVICE void add(const U* terms, int32_t edges) {
    JSEGMENT_EACH(c, columns()) values[c] = combine(values[c], T(terms[c]));
    count += edges;
  }

  template <class U>
  JSEGMENT_DEVICE void add(const Run<U, kPass>& other) {
    add(other.values, other.count);
  }

  // The run of another lane. The count is left behind unless the result is scaled by it.
  template <class Shuffle>
  JSEGMENT_DEVICE Run shuffled(const Shuffle& shuffle) const {
    Run other = *this;
    JSEGMENT_EACH(c, columns()) other.values[c] = shuffle(values[c]);
    if (config().scaled()) other.count = shuffle(count);
    return other;
  }

  JSEGMENT_DEVICE void write(const Example& example, uint32_t group, const Seat& seat) const {
    T results[kMost];
    const T divisor = config().scale == Scale::kSqrtN ? root(T(count)) : T(count);
    JSEGMENT_EACH(c, columns()) results[c] = config().scaled() ? values[c] / divisor : values[c];
    if (config().scale == Scale::kRms) {
      JSEGMENT_EACH(c, columns()) results[c] = root(results[c]);
    }
    if (seat.active) example.write(example.at(group, seat.column), columns(), results);
  }
};

// The total of a thread's edges in one group, taken pairwise.
template <Pass kPass, class T>
JSEGMENT_DEVICE Run<T, kPass> total_of(const Step<T>& step, int32_t group) {
  const Shape shape = config().*kPass;
  Run<T, kPass> run;
  JSEGMENT_EACH(c, shape.columns) {
    T terms[kMost];
    JSEGMENT_EACH(i, shape.rows) {
      terms[i] = step.group[i] == group ? step.values[i][c] : identity<T>();
    }
    JSEGMENT_EACH(i, shape.rows / 2) terms[i] = combine(terms[2 * i], terms[2 * i + 1]);
    JSEGMENT_EACH(i, shape.rows / 4) terms[i] = combine(terms[2 * i], terms[2 * i + 1]);
    run.values[c] = shape.rows == 8 ? combine(terms[0], terms[1]) : terms[0];
  }
  JSEGMENT_EACH(i, shape.rows) run.count += step.group[i] == group ? step.count[i] : 0;
  return run;
}

JSEGMENT_DEVICE void write_empty(const Example& example, Shape shape, uint32_t group,
                                 const Seat& seat) {
  Total fills[kMost];
  const Total fill = example.fill(identity<Total>());
  JSEGMENT_EACH(c, shape.columns) fills[c] = fill;
  if (seat.active) example.write(example.at(group, seat.column), shape.columns, fills);
}

}  // namespace jsegment::cuda
