// Prefetches the rows of sorted edges, whose list need not have been checked.
#pragma once

#include <algorithm>

#include "cpu/edges/terms.h"
#include "cpu/vectors/prefetch.h"

namespace jsegment {

// A row is prefetched, if at all, so many entries further on in the list, and then so many bytes.
struct Hints {
  bool any;
  int lead, beyond;
};

// For rows of which up to kBytes are read, and more than kBytes - kSpare.
template <int kBytes, int kSpare>
class Lookahead {
 public:
  // Of each row, `bytes` bytes are read.
  template <class A>
  JSEGMENT_INLINE Lookahead(const Terms<A>& terms, int64_t row_bytes, int64_t bytes)
      : hints_(terms.consecutive ? kForStream : for_table(terms.rows * row_bytes)),
        last_byte_(bytes - 1) {}

  // Calls body(hints). Each that is not a constant costs narrow rows a good part of their time. But
  // each case is a loop to compile, so rare kinds of row get only one, which always prefetches.
  template <bool kByCase, class Body>
  JSEGMENT_INLINE void with_hints(const Body& body) const {
    if constexpr (kByCase && kBytes <= kUnrolledRowBytes) {
      if (!hints_.any) return body(Hints{false, 0, 0});
    }
    if constexpr (kByCase) {
      hints_.beyond ? body(kForStream) : body(Hints{true, hints_.lead, 0});
    } else {
      body(always());
    }
  }

  JSEGMENT_INLINE Hints always() const { return {true, hints_.lead, hints_.beyond}; }

  // Asks for the row that is `offset` bytes past `data`.
  JSEGMENT_INLINE void expect(Hints known, const void* data, uint64_t offset) const {
    constexpr int64_t kLastLine = 64 * (kLines - 1);
    if (!known.any) return;
    offset += known.beyond;
    prefetch_row(data, offset, Int<kLines - 1>{});
    const int64_t last = kLastLine <= kBytes - kSpare ? kLastLine : std::min(kLastLine, last_byte_);
    prefetch(data, offset + last, 1);
  }

 private:
  static constexpr int kLines = (kBytes + 63) / 64;
  static constexpr Hints kForStream{true, 0, kStreamAhead + kRowsAhead * kBytes};

  static JSEGMENT_INLINE Hints for_table(int64_t table_bytes) {
    const int lead = rows_ahead_in(table_bytes, kBytes);
    return {lead > 0, lead, 0};
  }

  const Hints hints_;
  const int64_t last_byte_;
};

}  // namespace jsegment
