// Takes sorted terms in turn: picks the loop for each lot, writes the groups that it completes,
// fills the empty ones, and carries the last over to the next lot.
#pragma once

#include <algorithm>
#include <functional>

#include "cpu/loops/scalar_runs.h"
#include "cpu/loops/sweep.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

// The part of one group that has been reduced so far.
template <class Combine, class A>
struct Partial {
  Wide<A>* total;
  int64_t group = -1;
  int32_t count = 0;

  template <class From>
  void add(const From* row, int32_t rows, int width) {
    if (count == 0) std::fill_n(total, width, Combine::template kIdentity<A>);
    Wide<A>* to = total;
#pragma omp simd
    for (int c = 0; c < width; ++c) to[c] = Combine::template apply<Wide<A>>(to[c], row[c]);
    count += rows;
  }

  void write(const Output<A>& output, int width) {
    A row[kPanel];
#pragma omp simd
    for (int c = 0; c < width; ++c) row[c] = total[c];
    output.finish(Index::from(group), 1, row, &count);
  }
};

// Writes the groups strictly between `lower` and `upper`, and adds its part of those two to them.
template <class Combine, class A>
class Cursor {
 public:
  Cursor(const Job& job, Partial<Combine, A>& lower, Partial<Combine, A>& upper)
      : lower_(lower),
        upper_(upper),
        output_(job),
        width_(job.width),
        last_group_(std::min(upper.group, job.groups() - 1)),
        scaled_(job.scale != Scale::kNone),
        result_(in_place<A>(job[kOut], Index::from(0), width_)),
        direct_(result_ && writes_directly(job)),
        open_{open_total_, lower.group} {}

  // Returns how many of the terms it took: it stops at one that is out of order or out of range.
  int take(const Terms<A>& terms) {
    const int size = terms.size;
    const bool plain = terms.consecutive && !terms.weights && !terms.probes;
    const bool ends_follow = follows(terms.groups[0]) && follows(terms.groups[size - 1]);
    if (plain && ends_follow && counts_up(terms.groups, size)) return take_copies(terms);
    if (width_ == 1 && terms.consecutive)
      return ends_follow && runs_.find(terms.groups, size) ? take_scalars(terms) : 0;
    return sweep(terms, sweep_rows<Combine, A>);
  }

  // The same, by calls of loop(Terms, Sweep).
  template <class Loop>
  int sweep(const Terms<A>& terms, const Loop& loop) {
    int taken = 0;
    while (taken < terms.size && follows(terms.groups[taken]) &&
           static_cast<uint32_t>(terms.list[taken]) < terms.rows)
      taken += take_swept(terms.after(taken), loop);
    return taken;
  }

  void close() {
    const int64_t upper = upper_.group;
    if (open_.group < upper) {
      output_.fill({open_.group + 1, upper});
      move_to(upper);
    }
    if (open_.count) upper_.add(open_.total, open_.count, width_);
  }

 private:
  // Stores to the result overlap with the next run's reads. But narrow rows are scaled faster side
  // by side, and their gaps are filled faster all at once.
  static bool writes_directly(const Job& job) {
    const bool gaps = job.width < kRefilledWidth && job.edges < kFewEdges / 2 * job.groups();
    return !gaps && (job.scale == Scale::kNone || job.width >= kLanes<A>);
  }

  bool follows(int32_t group) const {
    return group >= 0 && group >= open_.group && group <= last_group_;
  }

  int take_scalars(const Terms<A>& terms) {
    reduce_scalars<Combine>(static_cast<const A*>(terms.data), terms.size, runs_.start, runs_.count,
                            totals_.data);
    settle(runs_.group, runs_.start, runs_.count, totals_.data + runs_.count - 1, false);
    return terms.size;
  }

  // Rows that are a group each need only be copied.
  int take_copies(const Terms<A>& terms) {
    const Array rows{static_cast<char*>(const_cast<void*>(terms.data)), terms.stride, terms.type,
                     true};
    const auto copy = [&](int first, int count, A* to) {
      const A* values = fetch(rows, Index::from(first), count, width_, to);
      if (values != to) std::copy_n(values, count * width_, to);
    };
    const int32_t *groups = terms.groups, *starts = Index::from(0).list;
    const int size = terms.size;
    if (result_) {
      const int first = groups[0] == open_.group, whole = size - 1 - first;
      copy(0, first, totals_.data);
      if (whole > 0) copy(first, whole, result_ + int64_t{groups[first]} * width_);
      copy(size - 1, 1, last_);
      settle(groups, starts, size, last_, true);
      return size;
    }
    for (int i = 0, count; i < size; i += count) {
      count = std::min(rows_in_buffer(width_), size - i);
      copy(i, count, totals_.data);
      settle(groups + i, starts + i, count, totals_.data + (count - 1) * width_, false);
    }
    return size;
  }

  template <class Loop>
  int take_swept(const Terms<A>& terms, const Loop& loop) {
    const int64_t group = terms.groups[0];
    A* const matrix = direct_ ? result_ : totals_.data;
    A* const first = direct_ && group != open_.group ? result_ + group * width_ : totals_.data;
    const int most_runs = 1 + (direct_ ? kBlock : rows_in_buffer(width_));
    loop(terms, Sweep<A>{last_group_, width_, first, last_, matrix, direct_, most_runs, runs_});
    settle(runs_.group, runs_.start, runs_.count, last_, direct_);
    return runs_.start[runs_.count];
  }

  // Finishes the runs that are whole groups, which are in the buffer unless they are `written`.
  void settle(const int32_t* group, const int32_t* start, int size, const A* last_total,
              bool written) {
    const int first = group[0] == open_.group, last = size - 1, whole = last - first;
    if (whole >= 0) {
      if (first) open_.add(totals_.data, start[1] - start[0], width_);
      int32_t counts[kBlock];
      if (scaled_) {
#pragma omp simd
        for (int i = 0; i < whole; ++i) counts[i] = start[first + i + 1] - start[first + i];
      }
      const Range between{open_.group + 1, group[last]};
      const Index rows =
          between.size() == whole ? Index::from(between.begin) : Index::of(group + first);
      if (written) {
        output_.fill_between(between, rows, whole);
        if (scaled_) scale_written(group + first, counts, whole);
      } else {
        output_.fill_around(between, rows, whole);
        output_.finish(rows, whole, totals_.data + first * width_, counts);
      }
      move_to(group[last]);
    }
    open_.add(last_total, start[size] - start[last], width_);
  }

  void scale_written(const int32_t* group, const int32_t* counts, int size) const {
    for (int begin = 0, end = 1; begin < size; begin = end++) {
      while (end < size && group[end] == group[end - 1] + 1) ++end;
      output_.finish(Index::from(group[begin]), end - begin,
                     result_ + int64_t{group[begin]} * width_, counts + begin);
    }
  }

  void move_to(int64_t group) {
    if (open_.count && open_.group == lower_.group) {
      lower_.add(open_.total, open_.count, width_);
    } else if (open_.count) {
      open_.write(output_, width_);
    }
    open_.group = group;
    open_.count = 0;
  }

  Partial<Combine, A>&lower_, &upper_;
  const Output<A> output_;
  const int width_;
  const int32_t last_group_;
  const bool scaled_;
  A* const result_;           // Null unless it can hold totals as they are.
  const bool direct_;         // Whether sweeps write whole groups there.
  Partial<Combine, A> open_;  // The last group seen.
  Wide<A> open_total_[kPanel];
  Runs runs_;
  Buffer<A> totals_;
  alignas(64) A last_[kPanel];
};

// Hands a cursor the terms of some edges, in some columns of a job. Returns false if the edges are
// not sorted.
template <class Combine, class A>
using Feed = std::function<bool(const Job& columns, Range edges, Cursor<Combine, A>&)>;

// reduce_sorted, for a caller with more to do at each edge. Every edge is fed once, even if it is
// padding.
bool sum_sorted(const Job& job, Pool& pool, const Feed<Sum, float>& feed);

}  // namespace jsegment
