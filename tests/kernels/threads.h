// What the C++ tests share.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "cpu/vectors/pool.h"

#define CHECK(condition)                                                        \
  do {                                                                          \
    if (condition) break;                                                       \
    std::fprintf(stderr, "%s:%d: failed %s\n", __FILE__, __LINE__, #condition); \
    std::_Exit(1);                                                              \
  } while (false)

// Starts a thread for each task, and throws once it has started `most`.
class Threads final : public jsegment::Pool {
 public:
  explicit Threads(int64_t count, size_t most = SIZE_MAX) : count_(count), most_(most) {}
  ~Threads() override {
    for (std::thread& thread : started_) thread.join();
  }
  int64_t threads() const override { return count_; }
  size_t started() const { return started_.size(); }

 private:
  void schedule(std::function<void()> task) override {
    if (started_.size() == most_) throw std::runtime_error("the pool is full");
    started_.emplace_back(std::move(task));
  }

  const int64_t count_;
  const size_t most_;
  std::vector<std::thread> started_;
};
