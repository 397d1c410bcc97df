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
  int lead, beyond;  // It is so many entries further on in the list, and then so many bytes.
  bool straddles;    // Whether it can reach into one more line, which is too far away to wait for.
};

// For rows of which up to kBytes are read, and more than kBytes - kSpare.
template <int kBytes, int kSpare>
class Lookahead {
 public:
  // Of each row, `bytes` bytes are read. Those of the first are at `data`.
  template <class A>
  JSEGMENT_INLINE Lookahead(const Terms<A>& terms, const char* data, int64_t row_bytes,
                            int64_t bytes)
      : hints_(terms.consecutive ? kForStream : for_table(data, terms.rows, row_bytes, bytes)),
        last_byte_(bytes - 1) {}

  // Calls body(hints). To test them at each edge costs a tenth of the time, and each that is not a
  // constant takes a register. But each case is a loop to compile, so only the usual sums get them.
  template <class Combine, class A, class Body>
  JSEGMENT_INLINE void with_hints(const Body& body) const {
    if constexpr (std::is_same_v<Combine, Sum> && std::is_same_v<A, float> && kVectorBytes > 16) {
      if (hints_.cache == Cache::kNone) return body(Hints{Cache::kNone, 0, 0, false});
      if (kForStream.cache != Cache::kNone && hints_.beyond) return body(kForStream);
      const int lead = waits_for_many_lines() ? hints_.lead : kAhead / 2;
      if (kBytes > 16 && hints_.straddles) return body(Hints{Cache::kFirst, lead, 0, true});
      body(Hints{Cache::kFirst, lead, 0, false});
    } else {
      body(hints_);
    }
  }

  // For a loop with so much to compute that a needless hint costs less than a test.
  JSEGMENT_INLINE Hints always() const {
    return {Cache::kFirst, hints_.lead, hints_.beyond, hints_.straddles};
  }

  // Asks for the row that is `offset` bytes past `data`.
  JSEGMENT_INLINE void expect(Hints known, const void* data, uint64_t offset) const {
    constexpr int64_t kLastLine = 64 * (kLines - 1);
    const auto* row =
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + offset + known.beyond);
    prefetch_row(known.cache, row, 0, Int<kLines - 1>{});
    prefetch_row(known.cache, row,
                 kLastLine <= kBytes - kSpare ? kLastLine : std::min(kLastLine, last_byte_),
                 Int<1>{});
    if (known.straddles) prefetch_row(known.cache, row, last_byte_, Int<1>{});
  }

 private:
  static constexpr int kLines = (kBytes + 63) / 64;
  static constexpr Hints kForStream{kBytes < kStreamedRowBytes ? Cache::kFirst : Cache::kNone, 0,
                                    kStreamAhead + kAhead / 2 * kBytes, false};

  static JSEGMENT_INLINE Hints for_table(const char* data, int64_t rows, int64_t row_bytes,
                                         int64_t bytes) {
    const int lead = rows_ahead_in(rows * row_bytes, kBytes);
    const bool far = rows * row_bytes > kFarTableBytes;
    return {cache_for(lead), lead, 0,
            kBytes > 16 && far && can_straddle(data, row_bytes, bytes, kLines)};
  }

  const Hints hints_;
  const int64_t last_byte_;
};

}  // namespace jsegment
