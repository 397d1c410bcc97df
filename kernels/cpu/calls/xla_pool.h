// Lends XLA's threads to a kernel, and turns what it throws into XLA's errors.
#pragma once

#include "cpu/vectors/pool.h"
#include "decode.h"

namespace jsegment {

inline std::atomic<int64_t> most_threads{0};

class XlaPool final : public Pool {
 public:
  explicit XlaPool(ffi::ThreadPool pool) : pool_(pool) {}
  int64_t threads() const override {
    const int64_t count = std::max<int64_t>(1, pool_.num_threads());
    if (count > most_threads) most_threads = count;
    return count;
  }

 private:
  void schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }
  ffi::ThreadPool pool_;
};

template <class Body>
ffi::Error guarded(ffi::ThreadPool threads, const Body& body) {
  try {
    XlaPool pool(threads);
    body(pool);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jsegment ran out of memory for partial results"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace jsegment
