#include "warp.h"

#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

namespace emulator {

Index threadIdx, blockIdx, gridDim;

namespace {

constexpr int kLanes = 32, kStackBytes = 1 << 18;

// A lane runs through every warp of the launch, and stops only to exchange values.
struct Lane {
  ucontext_t context;
  Index thread, block;
  // The exchange that it waits at. The line is 0 once it has finished.
  int line;
  uint64_t value;
  std::vector<char> stack = std::vector<char>(kStackBytes);
};

struct {
  Kernel kernel;
  const void *config, *arguments;
  unsigned warps_in_block;
  std::vector<unsigned> warps;
} job;

Lane lanes[kLanes];
int current;
ucontext_t scheduler;
uint64_t values[kLanes];

void run_lane() {
  Lane& lane = lanes[current];
  for (const unsigned warp : job.warps) {
    const unsigned block = warp / job.warps_in_block;
    threadIdx = lane.thread = {warp % job.warps_in_block * kLanes + current, 0};
    blockIdx = lane.block = {block % gridDim.x, block / gridDim.x};
    job.kernel(job.config, job.arguments);
  }
  lane.line = 0;
}

bool together(const Lane& a, const Lane& b) {
  return a.line == b.line && a.thread.x / kLanes == b.thread.x / kLanes && a.block.x == b.block.x &&
         a.block.y == b.block.y;
}

}  // namespace

const uint64_t* exchange(uint64_t value, int line) {
  Lane& lane = lanes[current];
  lane.value = value, lane.line = line;
  ++current;
  swapcontext(&lane.context, current < kLanes ? &lanes[current].context : &scheduler);
  threadIdx = lane.thread, blockIdx = lane.block;
  return values;
}

std::string launch(Kernel kernel, const void* config, const void* arguments, Index grid,
                   unsigned threads, unsigned seed) {
  gridDim = grid;
  job = {kernel, config, arguments, threads / kLanes, {}};
  job.warps.resize(grid.x * grid.y * job.warps_in_block);
  std::iota(job.warps.begin(), job.warps.end(), 0);
  std::shuffle(job.warps.begin(), job.warps.end(), std::minstd_rand(seed));
  for (Lane& lane : lanes) {
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack.data(), 0, kStackBytes};
    lane.context.uc_link = &scheduler;
    makecontext(&lane.context, run_lane, 0);
  }
  do {
    // A lane that waits hands over to the next. One that finishes comes back here.
    for (current = 0; current < kLanes; ++current) swapcontext(&scheduler, &lanes[current].context);
    for (int i = 0; i < kLanes; ++i) {
      if (!together(lanes[0], lanes[i])) {
        return "lanes diverge at lines " + std::to_string(lanes[0].line) + " and " +
               std::to_string(lanes[i].line);
      }
      values[i] = lanes[i].value;
    }
  } while (lanes[0].line);
  return "";
}

}  // namespace emulator
