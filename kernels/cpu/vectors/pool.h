// A parallel loop on borrowed threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "cpu/vectors/range_errors.h"

namespace jsegment {

// This base class has only the calling thread.
class Pool {
 public:
  virtual ~Pool() = default;
  virtual int64_t threads() const { return 1; }

  // Calls body(0) ... body(count - 1), each once, in no fixed order. Their exceptions and range
  // errors reach the caller, as in a plain loop.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    const int64_t helpers = count > 1 ? std::min(count, threads()) - 1 : 0;
    if (helpers == 0) {
      for (int64_t i = 0; i < count; ++i) body(i);
      return;
    }
    // A helper may start late, or never while the pool is busy. So the caller drains every
    // share and waits only for items under way, and the state outlives this call.
    const auto loop = std::make_shared<Loop>(count, helpers + 1, std::cref(body));
    try {
      for (int64_t i = 1; i <= helpers; ++i) {
        schedule([loop, i] {
          clear_range_errors();
          loop->drain(i);
        });
      }
    } catch (...) {
      // To unwind would free `body` under the helpers that did start, and the loop needs no more.
    }
    loop->drain(0);
    while (loop->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
    raise_range_errors(loop->raised.load(std::memory_order_relaxed));
    if (loop->error) std::rethrow_exception(loop->error);
  }

  // Calls body(begin, end) on ranges of `step` items that cover [0, count).
  template <class Body>
  void for_ranges(int64_t count, int64_t step, const Body& body) {
    for_each((count + step - 1) / step,
             [&](int64_t i) { body(i * step, std::min(count, (i + 1) * step)); });
  }

 private:
  // A thread starts on a share of neighbouring items, and then helps with the others' shares. So it
  // reads what it has prefetched, and two threads seldom clear the same fresh huge page.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  struct Loop {
    Loop(int64_t count, int64_t threads, std::function<void(int64_t)> body)
        : shares(threads), body(std::move(body)) {
      for (int64_t i = 0; i < threads; ++i) {
        shares[i].next.store(count * i / threads, std::memory_order_relaxed);
        shares[i].end = count * (i + 1) / threads;
      }
    }

    void drain(size_t own) {
      for (size_t turn = 0; turn < shares.size(); ++turn) {
        Share& share = shares[(own + turn) % shares.size()];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int64_t i = share.next.fetch_add(1, std::memory_order_relaxed);
          if (i < share.end) run(i);
        }
      }
    }

    void run(int64_t i) {
      try {
        body(i);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
      if (const int errors = range_errors()) raised.fetch_or(errors, std::memory_order_relaxed);
      done.fetch_add(1, std::memory_order_release);
    }

    std::vector<Share> shares;
    const std::function<void(int64_t)> body;
    std::atomic<int64_t> done{0};
    // It starts with the caller's, which a helper clears if the pool runs it on the same thread.
    std::atomic<int> raised{range_errors()};
    std::atomic<bool> failed{false};
    std::exception_ptr error;
  };

  virtual void schedule(std::function<void()> task) { task(); }
};

}  // namespace jsegment
