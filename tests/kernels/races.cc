// Takes the reductions through each way that they share work, for ThreadSanitizer. Several threads
// must give the bits that one gives.
#include <cstring>
#include <random>

#include "cpu/calls/run.h"
#include "cpu/edges/reader.h"
#include "threads.h"

namespace jsegment {
namespace {

enum class Order { kSorted, kShuffled, kOneSwap };

struct Problem {
  int64_t edges, width, segments, examples = 1;
};

std::vector<int32_t> make_ids(const Problem& problem, Order order) {
  std::minstd_rand random(1);
  std::vector<int32_t> ids(problem.edges);
  for (int64_t i = 0; i < problem.edges; ++i) {
    ids[i] = order == Order::kShuffled ? random() % problem.segments
                                       : i * problem.segments / problem.edges;
    // The second half has no padding, so that its sweeps check their own edges.
    if (i < problem.edges / 2 && random() % 50 == 0) ids[i] = i % 2 ? INT32_MIN : problem.segments;
  }
  if (order == Order::kOneSwap) ids[problem.edges * 3 / 4] = 0;
  return ids;
}

void compare(const Problem& problem, std::vector<int32_t>& ids, Op op, Scale scale, float unit) {
  const auto [edges, width, segments, examples] = problem;
  std::vector<float> table(examples * edges * width);
  for (size_t i = 0; i < table.size(); ++i) table[i] = unit * (1 + i % 97 / 97.f);
  float fill = 7;

  Call call{};
  call.examples = examples;
  call.batch_rank = 1;
  Job& job = call.first;
  job.slot = Slot::kSegments;
  job.op = op;
  job.scale = scale;
  job.edges = edges;
  job.num_segments = segments;
  job.width = job.head_width = width;
  const int64_t shared = 1;
  const auto pass = [&](Role role, void* data, Type type, const int64_t* batch, int64_t rows,
                        int64_t stride) {
    job.arrays[role] = {static_cast<char*>(data), stride, type, true};
    call.dimensions[role] = batch;
    call.example_bytes[role] = rows * job[role].row_bytes();
  };
  pass(kIds, ids.data(), Type::kS32, &shared, edges, 1);
  const bool moments = op == Op::kMoments;
  pass(moments ? kProbe : kTable, table.data(), Type::kF32, &call.examples, edges, width);
  if (op == Op::kMax) pass(kFill, &fill, Type::kF32, &shared, 1, 1);

  std::vector<float> alone(examples * segments * (moments ? 3 : width)), together(alone.size());
  Pool caller;
  pass(kOut, alone.data(), Type::kF32, &call.examples, segments, width);
  run(call, caller);
  Threads threads(4);
  job.arrays[kOut].data = reinterpret_cast<char*>(together.data());
  run(call, threads);
  CHECK(threads.started() > 0);
  CHECK(std::memcmp(alone.data(), together.data(), alone.size() * sizeof(float)) == 0);
}

// The gradients of a gather from as many rows as there are segments.
void compare_pair(const Problem& problem, std::vector<int32_t> indices) {
  const auto [edges, width, rows, examples] = problem;
  std::vector<int32_t> ids = make_ids(problem, Order::kShuffled);
  std::reverse(ids.begin(), ids.end());
  std::vector<float> values(std::max(edges, rows * width));
  for (size_t i = 0; i < values.size(); ++i) values[i] = 1 + i % 97 / 97.f;

  const auto call_for = [&, rows = rows, edges = edges, width = width](Slot slot, float* out) {
    const auto floats = [](float* data, int64_t stride) {
      return Array{reinterpret_cast<char*>(data), stride, Type::kF32, true};
    };
    Call call{};
    call.examples = 1;
    Job& job = call.first;
    job.slot = slot;
    job.edges = edges;
    job.num_segments = job.table_rows = rows;
    job.width = job.head_width = width;
    job.arrays[kIds] = list_at(ids.data());
    job.arrays[kIndices] = list_at(indices.data());
    job.arrays[kSegments] = floats(values.data(), width);
    const bool sums = slot == Slot::kTable;
    job.arrays[sums ? kWeights : kTable] = floats(values.data(), sums ? 1 : width);
    job.arrays[kOut] = floats(out, sums ? width : 1);
    return call;
  };
  const auto gradients = [&, totals = rows * width, edges = edges](Pool&& pool) {
    std::vector<float> out(totals + edges);
    run_pair(call_for(Slot::kTable, out.data()), call_for(Slot::kWeights, &out[totals]), pool);
    return out;
  };
  CHECK(gradients(Pool()) == gradients(Threads(4)));
}

}  // namespace
}  // namespace jsegment

int main() {
  using namespace jsegment;
  constexpr Problem kProblems[] = {
      {300'000, 1, 9},        // Parts of scalars, and chunks that share a segment.
      {300'000, 1, 300'000},  // Owners of scalars.
      {100'000, 3, 500},      // Parts of narrow rows, in double.
      {60'000, 4, 20'000},    // Short runs.
      {50'000, 9, 500},       // And in laps.
      {8'000, 70, 5'000},     // Owners of wide rows.
      {33'000, 96, 5'500},    // A sorted copy.
      {2'000, 40, 20'000},    // Mostly fill.
      {600, 1'100, 20},       // Panels.
      {2'000, 5, 7, 40},      // A batch.
  };
  for (const Problem& problem : kProblems) {
    for (const Order order : {Order::kSorted, Order::kShuffled, Order::kOneSwap}) {
      std::vector<int32_t> ids = make_ids(problem, order);
      compare(problem, ids, Op::kSum, Scale::kNone, 1);
      compare(problem, ids, Op::kSum, Scale::kMean, 1e38f);  // It overflows, and so runs twice.
      compare(problem, ids, Op::kMax, Scale::kNone, 1);
      if (problem.width == 1) compare(problem, ids, Op::kMoments, Scale::kMean, 1);
    }
  }
  constexpr Problem kPair{33'000, 70, 8'000};
  for (const Order order : {Order::kSorted, Order::kShuffled, Order::kOneSwap})
    compare_pair(kPair, make_ids(kPair, order));
}
