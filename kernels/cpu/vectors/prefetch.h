// Hints to the caches. Their addresses may lie anywhere, since a prefetch never faults.
#pragma once

#include <algorithm>

#include "cpu/vectors/simd.h"

namespace jsegment {

// Asks for `bytes` bytes at `base + offset`.
JSEGMENT_INLINE void prefetch(const void* base, int64_t offset, int64_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
#pragma GCC unroll 4
  for (int64_t done = 0; done < bytes; done += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + done), 0, 3);
  }
}

// The same for lines that will be written, which another core may hold.
JSEGMENT_INLINE void prefetch_to_write(const void* base, int64_t offset, int64_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  for (int64_t done = 0; done < bytes; done += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + done), 1, 3);
  }
}

// The same for a count of cache lines, which may be a constant.
template <class Count>
JSEGMENT_INLINE void prefetch_row(const void* matrix, int64_t offset, Count lines) {
  repeat(lines, [&](int64_t k) JSEGMENT_LAMBDA { prefetch(matrix, offset + 64 * k, 1); });
}

// Asks for the line some bytes past an entry of a list, as far as L2.
JSEGMENT_INLINE void prefetch_list(const void* entry, int64_t bytes = kStreamAhead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(entry) + bytes), 0,
                     2);
}

// How many rows early a loop asks for those of a table. The processor hides L2's latency by itself,
// and in a loop over narrow rows it looks further ahead.
inline int rows_ahead_in(int64_t table_bytes, int64_t row_bytes) {
  if (table_bytes <= (row_bytes <= 32 ? 2 * kL2Bytes : kL2Bytes / 2)) return 0;
  const int64_t bytes = table_bytes <= kL3Bytes ? kStreamAhead / 4 : 2 * kStreamAhead;
  return std::clamp<int64_t>(bytes / row_bytes, kRowsAhead, kFarRowsAhead);
}

}  // namespace jsegment
