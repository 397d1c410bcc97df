// Reduces edges in any order. There are two ways to share the work:
//  - Parts: each range of edges has accumulators of its own, which are merged at the end. This
//    changes the order of additions, so the number of parts depends on the shapes alone.
//  - Owners: each thread reads all the ids and takes the edges of a range of groups. This changes
//    no bit, so there can be as many owners as there are threads to spare.
#include "cpu/loops/accumulators.h"
#include "cpu/reductions/reductions.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

template <class Combine, class A>
class Scatter {
  using Part = Accumulators<Combine, A>;
  using Bits = std::conditional_t<sizeof(A) == 8, uint64_t, uint32_t>;

 public:
  explicit Scatter(const Job& job)
      : job_(job),
        output_(job),
        parts_(count_parts(job)),
        // Whole cache lines, so that no two parts share one.
        groups_((job.groups() + 63) / 64 * 64),
        direct_(in_place<A>(job[kOut], Index::from(0), job.width)),
        fills_(job[kFill] && bit_cast<Bits>(output_.fill_value()) !=
                                 bit_cast<Bits>(Combine::template kIdentity<A>)),
        prefilled_(direct_ && fills_ && job.scale == Scale::kNone &&
                   job.groups() > kFewEdges / 2 * job.edges),
        counted_(!prefilled_ && (fills_ || job.scale != Scale::kNone)),
        totals_(private_elements()),
        ticks_(parts_ * groups_),
        laps_(job.edges >= kLap ? parts_ * groups_ : 0),
        spilled_(Part::kSpills ? most_spills() * job.width : 0),
        spills_{spilled_.get()} {
    prefer_huge_pages(totals_.get(), private_elements() * sizeof(A));
  }

  void run(Pool& pool) const {
    const int64_t work = (job_.edges + job_.groups()) * job_.width / kTaskElements;
    const int64_t threads = work > 1 ? std::min(work, pool.threads()) : 1;
    if (threads == 1 && parts_ == 1) return reduce(0, {0, job_.groups()});
    // To pick a narrow row out costs an owner more than to add it to a total in the cache.
    const bool one_owner = job_.width <= kNarrow && cached() && !starts_sorted(job_);
    // Two owners that counted in one cache line would take it from each other at every edge.
    const int64_t unit = counts_terms() ? kCacheLine : 1;
    const std::vector<Range> owners =
        share_groups(job_, one_owner ? 1 : std::max<int64_t>(1, threads / parts_), unit);
    pool.for_each(parts_ * owners.size(),
                  [&](int64_t task) { reduce(task % parts_, owners[task / parts_]); });
    if (parts_ == 1) return;
    pool.for_ranges(job_.groups(), kTaskElements / job_.width / parts_,
                    [&](int64_t begin, int64_t end) { finish({begin, end}); });
  }

 private:
  bool cached() const { return groups_ * job_.width * sizeof(A) <= kL2Bytes; }

  int64_t private_elements() const {
    return (parts_ - (direct_ != nullptr)) * groups_ * job_.width;
  }

  int64_t most_spills() const { return std::min(job_.edges / kLap, parts_ * groups_); }

  Part part(int64_t number) const {
    const int64_t first = number * groups_, width = job_.width;
    A* totals =
        direct_ && number == 0 ? direct_ : totals_.get() + (parts_ - 1 - number) * groups_ * width;
    return {totals,
            ticks_.get() + first,
            job_.edges >= kLap ? laps_.get() + first : nullptr,
            &spills_,
            width,
            counted_,
            job_.edges * width * int64_t{sizeof(A)} > kL3Bytes,
            job_.groups()};
  }

  void reduce(int64_t number, Range owned) const {
    const Part accumulators = part(number);
    const Range edges{job_.edges * number / parts_, job_.edges * (number + 1) / parts_};
    EdgeReader reader(job_, owned);
    if (prefilled_) {
      output_.fill(owned);
      for (int64_t position = edges.begin; position < edges.end; position += kBlock) {
        const Block block = reader.read(position, edges.end);
        accumulators.reset(block.groups(job_), block.size);
      }
    } else {
      accumulators.reset(owned);
    }
    if (counts_terms()) std::fill_n(accumulators.ticks + owned.begin, owned.size(), 0);

    TermReader<A> source(job_);
    for (int64_t position = edges.begin; position < edges.end; position += kBlock) {
      source.for_parts(reader.read(position, edges.end),
                       [&](const Terms<A>& terms) { accumulators.add(terms); });
    }
    if (parts_ == 1 && (!direct_ || counted_ || accumulators.any_lap)) finish(owned);
  }

  bool counts_terms() const { return Part::kSpills || counted_; }

  // Adds a part's counts for some groups to `counts`, and its spilled sums to its totals.
  void settle(const Part& part, Range groups, int32_t* counts) const {
    const int64_t first = groups.begin;
    const int size = groups.size();
    const uint8_t* ticks = part.ticks + first;
    uint8_t any = 0;
#pragma omp simd reduction(| : any)
    for (int i = 0; i < size; ++i) {
      counts[i] += ticks[i] / 2;
      any |= ticks[i];
    }
    if (any % 2 == 0) return;
    for (int begin = 0; begin < size; begin += 8) {
      uint64_t word = 0;
      if (begin + 8 <= size) std::memcpy(&word, ticks + begin, 8);
      if (begin + 8 <= size && !(word & 0x0101010101010101u)) continue;
      for (int i = begin; i < std::min(size, begin + 8); ++i) {
        if (ticks[i] % 2 == 0) continue;
        part.close_laps(first + i);
        counts[i] += part.laps[first + i].terms;
      }
    }
  }

  void fill_empty(A* totals, const int32_t* counts, int size) const {
    const A fill = output_.fill_value();
    if (job_.width == 1) {
#pragma omp simd
      for (int i = 0; i < size; ++i)
        totals[i] = Part::occupied(counts[i], totals[i]) ? totals[i] : fill;
      return;
    }
    // They are listed first, since a branch at each group would be hard to predict.
    with_width(job_.width, [&](auto width) {
      int32_t empty[kBlock];
      int found = 0;
      for (int i = 0; i < size; ++i) {
        empty[found] = i;
        found += !Part::occupied(counts[i], totals[i * width]);
      }
      for (int i = 0; i < found; ++i) set(totals + empty[i] * width, fill, width);
    });
  }

  void finish(Range groups) const {
    const int64_t width = job_.width, step = rows_in_buffer(width);
    for (int64_t first = groups.begin; first < groups.end; first += step) {
      const int size = std::min(step, groups.end - first);
      int32_t counts[kBlock];
      std::fill_n(counts, size, 0);
      A* totals = part(0).totals + first * width;
      for (int64_t number = 0; number < parts_; ++number) {
        if (counts_terms()) settle(part(number), {first, first + size}, counts);
        if (number == 0) continue;
        const A* more = part(number).totals + first * width;
#pragma omp simd
        for (int64_t i = 0; i < size * width; ++i) totals[i] = Combine::apply(totals[i], more[i]);
      }
      if (counted_ && fills_) fill_empty(totals, counts, size);
      output_.finish(Index::from(first), size, totals, counts);
    }
  }

  const Job& job_;
  const Output<A> output_;
  const int64_t parts_, groups_;
  A* const direct_;       // The output, where it can hold the first part's totals.
  const bool fills_;      // Whether an empty group gets anything but the identity.
  const bool prefilled_;  // Whether so few groups have terms that it pays to start from the fill.
  const bool counted_;
  const Scratch<A> totals_;
  const Scratch<uint8_t> ticks_;
  const Scratch<Laps> laps_;
  const Scratch<double> spilled_;
  mutable Spills spills_;
};

}  // namespace

int64_t count_parts(const Job& job) {
  // A product is taken in row order, since another order overflows at other places.
  if (job.op == Op::kProd) return 1;
  const int64_t bytes = job.groups() * job.width * sizeof(float);
  if (job.width >= kOwnedWidth && bytes > (job.width >= 4 * kOwnedWidth ? kL2Bytes : kL3Bytes))
    return 1;
  const int64_t per_group = job.edges / job.groups(), work = job.edges * job.width;
  // Narrow rows are hard to share in any other way.
  if (per_group < kFewEdges - (job.width <= kNarrow / 2 ? 1 : 0)) return 1;
  const bool worth_two = work + 2 * kEdgeCost * job.edges >= 4 * kTaskElements;
  const int64_t affordable =
      std::min(2 + per_group / kEdgesPerPart,
               std::max<int64_t>(work / kTaskElements / 2, worth_two ? 2 : 1));
  int64_t parts = 1;
  while (2 * parts <= std::min(affordable, kMostParts)) parts *= 2;
  return parts;
}

template <class A>
void reduce_scattered(const Job& job, Pool& pool) {
  if (job.op == Op::kProd) return Scatter<Prod, A>(job).run(pool);
  with_combine(job.op, [&](auto combine) { Scatter<decltype(combine), A>(job).run(pool); });
}

template void reduce_scattered<float>(const Job&, Pool&);
template void reduce_scattered<double>(const Job&, Pool&);
template void reduce_scattered<int32_t>(const Job&, Pool&);

}  // namespace jsegment
