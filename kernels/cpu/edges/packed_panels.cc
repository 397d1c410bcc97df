#include "cpu/edges/packed_panels.h"

#include <vector>

#include "cpu/edges/panel.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

// Copies `bytes` bytes of each row.
void copy_rows(const Array& from, const Array& to, Range rows, int64_t bytes) {
  const int64_t from_bytes = from.row_bytes(), to_bytes = to.row_bytes();
  const char* source = from.data + rows.begin * from_bytes;
  char* target = to.data + rows.begin * to_bytes;
  for (int64_t left = rows.size(); left; --left, source += from_bytes, target += to_bytes) {
    prefetch(source, kRowsAhead * from_bytes, bytes);
    std::memcpy(target, source, bytes);
  }
}

}  // namespace

PackedPanels::PackedPanels(const Job& job)
    : job_(job),
      role_(job[kTable] ? kTable : kSegments),
      rows_(job[kTable] ? job.table_rows : job.num_segments) {
  if (!job[role_] || !job[kIndices] || job.has_factor()) return;
  const int64_t element = bytes_of(job[role_].type);
  // Each panel reads the lists again, so they are narrow only where they would leave the cache.
  const int64_t fitting = 2 * kL3Bytes / rows_ / (kPackedRowBytes / 2) * (kPackedRowBytes / 2);
  const int64_t usual = std::min(fitting, kPackedRowBytes) / element;
  if (!usual) return;
  const bool has_heads =
      (job[kWeights] || job.slot == Slot::kWeights) && job.head_width < job.width;
  unit_ = !has_heads ? kCacheLine / element : job.head_width % usual ? job.head_width : usual;
  if (unit_ > 2 * usual) return;
  // A few columns more cost less than another pass.
  const int64_t columns = std::max<int64_t>(1, usual / unit_) * unit_;
  count_ = std::max<int64_t>(1, (job.width + columns / 2) / columns);
}

bool PackedPanels::edges_spread() const {
  std::vector<uint8_t> met(rows_);
  EdgeReader reader(job_);
  const int64_t begin = job_.edges / 4, end = std::min(job_.edges, begin + rows_ / 2);
  for (int64_t position = begin; position < end; position += kBlock) {
    const Block block = reader.read(position, end);
    const Index list = role_ == kTable ? block.row : block.segment;
    for (int i = 0; i < block.size; ++i) met[list[i]] = 1;
  }
  return std::count(met.begin(), met.end(), 1) >= kPackedSpread * rows_;
}

bool PackedPanels::for_each(Pool& pool, const std::function<bool(const Job&)>& body) const {
  const int64_t units = parts_of(job_.width, unit_), element = bytes_of(job_[role_].type);
  const int64_t bytes = rows_ * whole_lines(parts_of(units, count_) * unit_ * element);
  const Scratch<char> copy(bytes);
  prefer_huge_pages(copy.get(), bytes);
  for (int64_t i = 0; i < count_; ++i) {
    const Range tile = Tiles{job_.width, unit_, count_}[i];
    Job columns = panel(job_, tile.begin, tile.size());
    const Array from = columns[role_];
    const Array to{copy.get(), whole_lines(columns.width * element) / element, from.type, true};
    pool.for_ranges(rows_, kTaskElements / columns.width, [&](int64_t begin, int64_t end) {
      copy_rows(from, to, {begin, end}, columns.width * element);
    });
    columns.arrays[role_] = to;
    if (!body(columns)) return false;
  }
  return true;
}

}  // namespace jsegment
