// Gathers narrow rows from a copy in which each starts on a cache line, and so takes fewer.
#pragma once

#include <map>
#include <mutex>
#include <thread>

#include "call.h"
#include "cpu/memory.h"

namespace jsegment {

// Each thread makes a copy of its own. To read one that another core had just written cost more
// than it saved, whenever the two shared no cache.
class AlignedRows {
 public:
  AlignedRows(const Job& job, int64_t threads);

  // The job, with the calling thread's copy if that pays.
  Job own_job();

 private:
  const Job& job_;
  const Role role_;  // The operand that is gathered.
  const bool pays_;
  std::mutex mutex_;
  std::map<std::thread::id, Scratch<char>> copies_;
};

}  // namespace jsegment
