#include "cpu/edges/reader.h"

#include <algorithm>
#include <array>

#include "cpu/edges/lists.h"
#include "cpu/vectors/prefetch.h"

namespace jsegment {
namespace {

alignas(64) constexpr auto kIota = [] {
  std::array<int32_t, kBlock + kSlack> iota{};
  for (size_t i = 0; i < iota.size(); ++i) iota[i] = i;
  return iota;
}();

void pad(int32_t* list, int size) { std::fill_n(list + size, kSlack, size ? list[size - 1] : 0); }

template <class T>
void narrow(const Array& array, int64_t first, int size, int32_t* to) {
  const T* from = array.as<T>() + first;
#pragma omp simd
  for (int i = 0; i < size; ++i) to[i] = static_cast<uint64_t>(from[i]) > INT32_MAX ? -1 : from[i];
}

// Some entries of a vector of `length` integers as int32: in place where they can be, else in `to`.
const int32_t* read_list(const Array& array, int64_t first, int size, int64_t length, int32_t* to) {
  if (array.type == Type::kS32 && first + size + kSlack <= length)
    return array.as<int32_t>() + first;
  switch (array.type) {
    case Type::kS8: narrow<int8_t>(array, first, size, to); break;
    case Type::kU8: narrow<uint8_t>(array, first, size, to); break;
    case Type::kS16: narrow<int16_t>(array, first, size, to); break;
    case Type::kU16: narrow<uint16_t>(array, first, size, to); break;
    case Type::kS32:
    case Type::kU32: std::copy_n(array.as<int32_t>() + first, size, to); break;
    default: narrow<int64_t>(array, first, size, to);
  }
  pad(to, size);
  return to;
}

}  // namespace

bool all_within(const int32_t* list, int size, Range range) {
  const uint32_t begin = range.begin;
  Unsigned largest{};
  const auto larger = [](Unsigned a, Unsigned b) JSEGMENT_LAMBDA { return a > b ? a : b; };
  const auto distances = [&](int i) JSEGMENT_LAMBDA { return (Unsigned)ints(list + i) - begin; };
  int i = 0;
  for (; i + 4 * kIdLanes <= size; i += 4 * kIdLanes) {
    largest =
        larger(largest, larger(larger(distances(i), distances(i + kIdLanes)),
                               larger(distances(i + 2 * kIdLanes), distances(i + 3 * kIdLanes))));
  }
  for (; i + kIdLanes <= size; i += kIdLanes) largest = larger(largest, distances(i));
  const Unsigned limit = splat<Unsigned>(static_cast<uint32_t>(range.size()));
  return below(largest, limit) == first_lanes(kIdLanes) &&
         !(~below(distances(i), limit) & first_lanes(size - i));
}

bool counts_up(const int32_t* list, int size) {
  const int32_t first = list[0];
  if (list[size - 1] - first != size - 1) return false;
  prefetch(list, kStreamAhead, size * sizeof *list);
  int32_t differences = 0;
#pragma omp simd reduction(| : differences)
  for (int i = 0; i < size; ++i) differences |= list[i] - first - i;
  return !differences;
}

Index Index::from(int64_t first) { return {kIota.data(), first, true}; }

EdgeReader::EdgeReader(const Job& job, Range owned)
    : job_(job), segments_{0, job.num_segments}, rows_{0, job.table_rows} {
  (job.by_ids() ? segments_ : rows_) = owned;
}

Block EdgeReader::read(int64_t position, int64_t end) {
  const int size = std::min<int64_t>(kBlock, end - position);
  const int64_t edges = job_.edges;
  const bool gathers = job_[kIndices].present;
  const Index edge = Index::from(position);
  const int32_t* segment = read_list(job_[kIds], position, size, edges, segment_);
  const int32_t* row = gathers ? read_list(job_[kIndices], position, size, edges, row_) : nullptr;
  if (all_within(segment, size, segments_) && (!gathers || all_within(row, size, rows_))) {
    return {size, edge, gathers ? Index::of(row) : edge, Index::of(segment)};
  }

  int kept = 0;
  for (int i = 0; i < size; i += kIdLanes) {
    prefetch(segment + i, kStreamAhead, 1);
    const Ints segments = ints(segment + i);
    unsigned keep = within(segments, segments_) & first_lanes(size - i);
    if (gathers) {
      const Ints rows = ints(row + i);
      keep &= within(rows, rows_);
      compress(row_ + kept, rows, keep);
    }
    compress(edge_ + kept, ints(edge.list + i) + static_cast<int32_t>(edge.first), keep);
    compress(segment_ + kept, segments, keep);
    kept += __builtin_popcount(keep);
  }
  for (int32_t* list : {edge_, segment_, gathers ? row_ : edge_}) pad(list, kept);
  return {kept, Index::of(edge_), Index::of(gathers ? row_ : edge_), Index::of(segment_)};
}

void EdgeReader::expect(int64_t position) const {
  for (const Role role : {kIds, kIndices}) {
    if (job_[role]) prefetch(job_[role].data, position * bytes_of(job_[role].type), 1);
  }
}

Block EdgeReader::read_unchecked(int64_t position, int64_t end) const {
  const Array &ids = job_[kIds], &indices = job_[kIndices];
  const Index edge = Index::from(position);
  if (ids.type != Type::kS32 || (indices && indices.type != Type::kS32))
    return {0, edge, edge, edge};
  const int64_t readable = job_.edges - kSlack - position;
  const int size = end - position <= readable ? end - position : readable / kBlock * kBlock;
  return {size, edge, indices ? Index::of(indices.as<int32_t>() + position) : edge,
          Index::of(ids.as<int32_t>() + position)};
}

bool Runs::find(const int32_t* list, int size) {
  group[0] = list[0];
  start[0] = 0;
  int64_t found = 1;
  unsigned decreases = 0;
  Ints positions = ints(kIota.data() + 1);
  const auto step = [&](int64_t i, unsigned lanes) JSEGMENT_LAMBDA {
    const Ints before = ints(list + i - 1), values = ints(list + i);
    const unsigned starts = below(before, values) & lanes;
    decreases |= below(values, before) & lanes;
    if (kHasPermute || starts) {
      compress(start + found, positions, starts);
      found += __builtin_popcount(starts);
    }
    positions += kIdLanes;
  };
  int64_t i = 1;
  for (; i + 16 <= size; i += 16) {
    prefetch(list + i, kStreamAhead, 1);
    unrolled<16 / kIdLanes>([&](int k) JSEGMENT_LAMBDA { step(i + k * kIdLanes, ~0u); });
  }
  for (; i < size; i += kIdLanes) step(i, first_lanes(size - i));
  for (int64_t run = 1; run < found; ++run) group[run] = list[start[run]];
  count = found;
  start[found] = size;
  return !decreases;
}

bool starts_sorted(const Job& job) {
  EdgeReader reader(job);
  const Block sample = reader.read(0, std::min<int64_t>(job.edges, 16));
  return std::is_sorted(sample.groups(job), sample.groups(job) + sample.size);
}

bool starts_near(const Job& job, Role end) {
  EdgeReader reader(job);
  const Block sample = reader.read(0, job.edges);
  return !sample.size || is_near((end == kIds ? sample.segment : sample.row).list, sample.size);
}

std::vector<Range> share_groups(const Job& job, int64_t count, int64_t unit) {
  std::vector<int32_t> sample;
  if (count > 1) {
    EdgeReader reader(job);
    for (int64_t position = 0; position < job.edges; position += job.edges / 64 + 1) {
      const Block block = reader.read(position, std::min(job.edges, position + 4));
      sample.insert(sample.end(), block.groups(job), block.groups(job) + block.size);
    }
    std::sort(sample.begin(), sample.end());
  }
  std::vector<Range> shares;
  for (int64_t i = 1, begin = 0; i <= count; ++i) {
    int64_t end = job.groups();
    if (i < count) {
      end = (sample.empty() ? end * i / count : sample[sample.size() * i / count]) / unit * unit;
    }
    if (end > begin) shares.push_back({begin, end});
    begin = end;
  }
  return shares;
}

}  // namespace jsegment
