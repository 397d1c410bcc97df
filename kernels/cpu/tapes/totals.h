// The totals of a port: those of the call, or those that one thread keeps for a task.
#pragma once

#include <atomic>
#include <numeric>
#include <thread>

#include "cpu/tapes/frame.h"
#include "cpu/vectors/combine.h"
#include "cpu/vectors/memory.h"
#include "cpu/vectors/prefetch.h"

namespace jsegment {

template <class A>
class Totals {
 public:
  Totals(const Port& port, A* data)
      : port_(port),
        data_(data),
        ticks_(port.rows),
        spilled_(sizeof(A) == 4 && !is_extreme() ? port.rows * port.width : 0) {}

  void clear(int64_t begin, int64_t end) {
    with_combine([&](auto combine) {
      set(data_ + begin * port_.width, combine.template kIdentity<A>, (end - begin) * port_.width);
    });
    std::fill(ticks_.get() + begin, ticks_.get() + end, 0);
  }

  // Adds the rows of `partial` that entry(0) ... entry(count - 1) name.
  template <class Entry>
  void add(const Partial& partial, int64_t count, const Entry& entry) {
    with_combine([&](auto combine) {
      with_width(port_.width, [&](auto width) { add_rows(partial, count, entry, combine, width); });
    });
  }

  void finish(int64_t begin, int64_t end) {
    for (int64_t id = begin; id < end; ++id) {
      if (ticks_.get()[id] < kHasSpilled) continue;
      for (int64_t i = id * port_.width; i < (id + 1) * port_.width; ++i) {
        data_[i] = spilled_.get()[i] + data_[i];
      }
    }
  }

  // Finishes them, and lists the ids of those that were added to.
  Partial listed(int32_t* ids) {
    finish(0, port_.rows);
    int64_t count = 0;
    for (int64_t id = 0; id < port_.rows; ++id) {
      ids[count] = id;
      count += ticks_.get()[id] != 0;
    }
    return {reinterpret_cast<char*>(data_), ids, count, port_.width, true};
  }

  // Clears what `listed` listed, a run of neighbours at a time.
  void clear(const Partial& partial) {
    for (int64_t first = 0, end; first < partial.count; first = end) {
      for (end = first + 1; end < partial.count &&
                            (partial.ids[end] - partial.ids[end - 1]) * port_.width <= kCacheLine;)
        ++end;
      clear(partial.ids[first], partial.ids[end - 1] + 1);
    }
  }

 private:
  static constexpr uint8_t kHasSpilled = 0x80;

  bool is_extreme() const { return port_.access == Access::kMax || port_.access == Access::kMin; }

  template <class Body>
  void with_combine(const Body& body) const {
    if (!is_extreme()) return body(Sum{});
    port_.access == Access::kMin ? body(Min{}) : body(Max{});
  }

  template <class Entry, class Combine, class Width>
  __attribute__((noinline)) void add_rows(Partial partial, int64_t count, Entry entry, Combine,
                                          Width width) {
    const A* const rows = reinterpret_cast<A*>(partial.rows);
    const int64_t size = port_.rows, bytes = width * sizeof(A);
    A* const data = data_;
    uint8_t* const ticks = ticks_.get();
    const auto ask_for = [&](int64_t i) JSEGMENT_LAMBDA {
      prefetch_to_write(data, partial.ids[entry(i)] * bytes, std::min(bytes, kStripeBytes));
    };
    for (int64_t i = 0; i < std::min<int64_t>(count, kRowsAhead); ++i) ask_for(i);
    for (int64_t i = 0; i < count; ++i) {
      if (i + kRowsAhead < count) ask_for(i + kRowsAhead);
      const int64_t id = uint32_t(partial.ids[entry(i)]);
      if (id >= size) continue;
      A* const to = data + id * width;
      const A* const from = rows + (partial.is_dense ? id : entry(i)) * partial.stride;
      for_columns<A>(width, [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
        store<A, lanes>(to + c, Combine::apply(load<A, lanes>(to + c), load<A, lanes>(from + c)));
      });
      if constexpr (std::is_same_v<Combine, Sum> && sizeof(A) == 4) {
        if (++ticks[id] % kHasSpilled == kTapeLap) spill(id);
      } else {
        ticks[id] = 1;
      }
    }
  }

  // A long sum carries into doubles, whose pages cost nothing until then.
  __attribute__((noinline)) void spill(int64_t id) {
    const bool adds = ticks_.get()[id] >= kHasSpilled;
    for (int64_t i = id * port_.width; i < (id + 1) * port_.width; ++i) {
      spilled_.get()[i] = (adds ? spilled_.get()[i] : 0) + data_[i];
      data_[i] = 0;
    }
    ticks_.get()[id] = kHasSpilled;
  }

  const Port port_;
  A* const data_;
  const Scratch<uint8_t> ticks_;  // How often each row was added to, since it last carried.
  const Scratch<double> spilled_;
};

// Tasks add to the call's totals in their own order, so the bits do not depend on the threads. The
// totals are cut into stripes, each with a turn of its own, so that many tasks can add at once.
template <class A>
class SharedTotals : public Totals<A> {
 public:
  SharedTotals(const Port& port, char* data, int64_t threads)
      : Totals<A>(port, reinterpret_cast<A*>(data)),
        rows_(port.rows),
        rows_in_turn_(std::max<int64_t>(kStripeBytes / (port.width * sizeof(A)), 1)),
        turns_(std::clamp<int64_t>(threads / kThreadsPerStripe, 1, kMostStripes)) {}

  // Every earlier task has started, so this waits only for threads that are running. `order` has
  // room for an entry for each row.
  void add_in_turn(const Partial& partial, int64_t task, int32_t* order) {
    const uint32_t stripes = turns_.size();
    int32_t ends[kMostStripes + 1] = {};
    const auto for_entries = [&](const auto& body) {
      for (int32_t i = 0; i < partial.count; ++i) {
        const uint32_t id = partial.ids[i];
        if (id < rows_) body(i, id / rows_in_turn_ % stripes);
      }
    };
    if (stripes > 1) {
      for_entries([&](int32_t, uint32_t stripe) { ++ends[stripe + 1]; });
      std::partial_sum(ends, ends + stripes, ends);
      for_entries([&](int32_t i, uint32_t stripe) { order[ends[stripe]++] = i; });
    } else {
      std::iota(order, order + partial.count, 0);
      ends[0] = partial.count;
    }
    for (uint32_t stripe = 0, first = 0; stripe < stripes; first = ends[stripe++]) {
      std::atomic<int64_t>& turn = turns_[stripe].task;
      while (turn.load(std::memory_order_acquire) != task) std::this_thread::yield();
      this->add(partial, ends[stripe] - first, [own = order + first](int64_t i) { return own[i]; });
      turn.store(task + 1, std::memory_order_release);
    }
  }

 private:
  struct alignas(kCacheLine) Turn {
    std::atomic<int64_t> task{0};
  };

  const uint32_t rows_, rows_in_turn_;
  std::vector<Turn> turns_;
};

}  // namespace jsegment
