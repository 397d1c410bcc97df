// Prefetches the rows of sorted edges, whose list need not have been checked.
#pragma once

#include <algorithm>

#include "cpu/combine.h"
#include "cpu/prefetch.h"
#include "cpu/terms.h"

namespace jsegment {

// How a row is prefetched.
struct Hints {
  Cache cache;
  int lead;        // How many rows early.
  bool straddles;  // Whether it can reach into one more line, which is too far away to wait for.
};

// For up to kBytes of each row.
template <int kBytes>
class Lookahead {
 public:
  // Of each row, `bytes` bytes are read. Those of the first are at `data`.
  template <class A>
  JSEGMENT_INLINE Lookahead(const Terms<A>& terms, const char* data, int64_t row_bytes,
                            int64_t bytes)
      : hints_(terms.consecutive ? for_stream() : for_table(data, terms.rows, row_bytes, bytes)),
        first_(reinterpret_cast<uintptr_t>(data) + (terms.consecutive ? kStreamAhead : 0)),
        last_byte_(first_ + bytes - 1),
        last_line_(std::min(first_ + 64 * (kLines - 1), last_byte_)) {}

  // Calls body(hints). To test them at each edge costs a tenth of the time, but each case is a loop
  // to compile, so only the usual sums get constants.
  template <class Combine, class A, class Body>
  JSEGMENT_INLINE void with_hints(const Body& body) const {
    if constexpr (std::is_same_v<Combine, Sum> && std::is_same_v<A, float> && kVectorBytes > 16) {
      if (hints_.cache == Cache::kNone) return body(Hints{Cache::kNone, 0, false});
      const int lead = waits_for_many_lines() ? hints_.lead : kAhead / 2;
      if (kBytes > 16 && hints_.straddles) return body(Hints{Cache::kFirst, lead, true});
      body(Hints{Cache::kFirst, lead, false});
    } else {
      body(hints_);
    }
  }

  // Asks for the row that is so many bytes past the first.
  JSEGMENT_INLINE void expect(Hints known, uint64_t offset) const {
    const void* row = reinterpret_cast<const void*>(offset);
    prefetch_row(known.cache, row, first_, Int<kLines - 1>{});
    prefetch_row(known.cache, row, last_line_, Int<1>{});
    if (known.straddles) prefetch_row(known.cache, row, last_byte_, Int<1>{});
  }

 private:
  static constexpr int kLines = (kBytes + 63) / 64;

  static JSEGMENT_INLINE Hints for_stream() {
    return {kBytes < kStreamedRowBytes ? Cache::kFirst : Cache::kNone, kAhead / 2, false};
  }

  static JSEGMENT_INLINE Hints for_table(const char* data, int64_t rows, int64_t row_bytes,
                                         int64_t bytes) {
    const int lead = rows_ahead_in(rows * row_bytes, kBytes);
    const uintptr_t offsets = row_bytes | reinterpret_cast<uintptr_t>(data) | 64;
    const int64_t worst_offset = 64 - (offsets & -offsets);
    const bool far = rows * row_bytes > kFarTableBytes;
    return {cache_for(lead), lead, kBytes > 16 && far && worst_offset + bytes > 64 * kLines};
  }

  const Hints hints_;
  const int64_t first_, last_byte_, last_line_;
};

}  // namespace jsegment
