#include "cpu/aligned_rows.h"

#include <cstring>
#include <numeric>

#include "cpu/prefetch.h"

namespace jsegment {
namespace {

bool repays(int64_t rows, int64_t bytes, int64_t edges) {
  const int64_t aligned = whole_lines(bytes), copied = rows * aligned;
  if (copied <= kCachedTableBytes || copied > kMostAlignedBytes) return false;
  // Where they lie, rows touch so many more bytes of whole lines, on average.
  const int64_t saved = bytes + kCacheLine - std::gcd(bytes, kCacheLine) - aligned;
  return 2 * bytes > kCacheLine && saved * kReadPerSaved >= aligned &&
         saved * edges >= kSavedPerCopied * copied;
}

// A row's last line runs on into the next row, which is no shorter than the gap.
void copy_lines(const char* from, int64_t rows, int64_t bytes, char* to) {
  for (const int64_t aligned = whole_lines(bytes); --rows; from += bytes, to += aligned) {
    for (int64_t at = 0; at < aligned; at += kCacheLine) {
      prefetch(from + at, kStreamAhead, 1);
      prefetch(to + at, kStreamAhead, 1);
      std::memcpy(to + at, from + at, kCacheLine);
    }
  }
  std::memcpy(to, from, bytes);
}

}  // namespace

AlignedRows::AlignedRows(const Job& job, int64_t threads)
    : job_(job),
      role_(job.by_ids() ? kTable : kSegments),
      pays_(job[kIndices] && !job.has_factor() && job[role_].stride == job.width &&
            repays(job.others(), job[role_].row_bytes(), job.edges / threads)) {}

Job AlignedRows::own_job() {
  Job job = job_;
  if (!pays_) return job;
  Array& rows = job.arrays[role_];
  const int64_t aligned = whole_lines(rows.row_bytes());
  std::unique_lock lock(mutex_);
  const auto [entry, fresh] =
      copies_.try_emplace(std::this_thread::get_id(), job.others() * aligned);
  char* const copy = entry->second.get();
  lock.unlock();
  if (fresh) copy_lines(rows.data, job.others(), rows.row_bytes(), copy);
  rows.data = copy;
  rows.stride = aligned / bytes_of(rows.type);
  return job;
}

}  // namespace jsegment
