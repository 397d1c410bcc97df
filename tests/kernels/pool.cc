// The parallel loop, on real threads. tests/backends/test_kernels.py runs this, and so does `make
// sanitize`.
#include <chrono>

#include "threads.h"

namespace {

void finishes_when_scheduling_throws() {
  for (size_t most = 0; most < 4; ++most) {
    Threads pool(4, most);
    std::vector<int> visits(16);
    pool.for_each(visits.size(), [&](int64_t i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      ++visits[i];
    });
    CHECK(visits == std::vector<int>(16, 1));
  }
}

void visits_each_item_once() {
  for (const int threads : {2, 3, 8}) {
    for (const int count : {0, 1, 2, 7, 9, 1000}) {
      Threads pool(threads);
      std::vector<int> visits(count);
      pool.for_each(count, [&](int64_t i) { ++visits[i]; });
      CHECK(visits == std::vector<int>(count, 1));
    }
  }
}

// Whoever has the first item waits for all the others, so another thread must finish its share.
void takes_over_a_stalled_share() {
  Threads pool(2);
  std::atomic<int> others{0};
  pool.for_each(10, [&](int64_t i) {
    if (i) ++others;
    while (!i && others < 9) std::this_thread::yield();
  });
  CHECK(others == 9);
}

// Runs `action` once, in a loop of two items, on the thread that is not the caller's.
template <class Action>
void on_a_helper(const Action& action) {
  Threads pool(2);
  const auto caller = std::this_thread::get_id();
  std::atomic<int> arrived{0};
  pool.for_each(2, [&](int64_t) {
    for (++arrived; arrived < 2;) std::this_thread::yield();
    if (std::this_thread::get_id() != caller) action();
  });
}

void hands_on_an_exception() {
  try {
    on_a_helper([] { throw 7; });
    CHECK(false);
  } catch (int thrown) {
    CHECK(thrown == 7);
  }
}

void hands_on_range_errors() {
  jsegment::clear_range_errors();
  on_a_helper([] {});
  CHECK(jsegment::range_errors() == 0);
  volatile float large = 1e38f;
  on_a_helper([&] { large = large * 10; });
  CHECK(jsegment::range_errors() == FE_OVERFLOW);
}

}  // namespace

int main() {
  visits_each_item_once();
  takes_over_a_stalled_share();
  finishes_when_scheduling_throws();
  hands_on_an_exception();
  hands_on_range_errors();
}
