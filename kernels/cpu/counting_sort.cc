#include "cpu/counting_sort.h"

#include <algorithm>
#include <utility>

#include "cpu/edges.h"
#include "cpu/prefetch.h"

namespace jsegment {

CountingSort::CountingSort(const Job& job, Pool& pool)
    : order_(job.edges + kAhead), starts_(job.groups() + 1) {
  prefer_huge_pages(order_.get(), job.edges * sizeof(int32_t));
  // Each part of the edges has counts of its own. There is only one stable sort, however many.
  const int64_t groups = job.groups();
  const int64_t affordable = job.edges / std::max(kTaskElements / kEntryCost, 2 * groups);
  const int64_t parts = affordable > 1 ? std::min(affordable, pool.threads()) : 1;
  std::vector<int32_t> places(parts * groups);
  const auto for_blocks = [&](const auto& body) {
    pool.for_each(parts, [&](int64_t part) {
      EdgeReader reader(job);
      const int64_t end = job.edges * (part + 1) / parts;
      for (int64_t position = job.edges * part / parts; position < end; position += kBlock)
        body(reader.read(position, end), places.data() + part * groups);
    });
  };

  for_blocks([&](const Block block, int32_t* counts) {
    const int32_t* list = block.groups(job);
    for (int i = 0; i < block.size; ++i) ++counts[list[i]];
  });
  int32_t total = 0;
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t i = group; i < parts * groups; i += groups)
      total += std::exchange(places[i], total);
    starts_[group + 1] = total;
  }
  int32_t* const order = order_.get();
  for_blocks([&](const Block block, int32_t* next) {
    const int32_t* list = block.groups(job);
    int32_t place[kBlock + kAhead];
    for (int i = 0; i < block.size; ++i) place[i] = next[list[i]]++;
    std::fill_n(place + block.size, kAhead, 0);
    for (int i = 0; i < block.size; ++i) {
      prefetch_row(Cache::kSecond, order, place[i + kAhead] * sizeof *order, Int<1>{});
      order[place[i]] = block.edge[i];
    }
  });
  std::fill_n(order + total, kAhead, 0);
}

}  // namespace jsegment
