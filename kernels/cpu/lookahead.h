// Prefetches the rows of a sweep.
#pragma once

#include <algorithm>

#include "cpu/terms.h"

namespace jsegment {

// For up to kBytes of each row. The list need not have been checked.
template <int kBytes>
class Lookahead {
 public:
  // Of each row, `bytes` bytes are read. Those of the first are at `data`.
  template <class A>
  JSEGMENT_INLINE Lookahead(const Terms<A>& terms, const char* data, int64_t row_bytes,
                            int64_t bytes)
      : cache(!terms.consecutive           ? cache_for_gather(terms.rows * row_bytes, kBytes)
              : kBytes < kStreamedRowBytes ? Cache::kFirst
                                           : Cache::kNone),
        data_(reinterpret_cast<uintptr_t>(data) + (terms.consecutive ? kStreamAhead : 0)),
        row_bytes_(row_bytes),
        last_line_(std::min<int64_t>(64 * (kLines - 1), bytes - 1)) {
    const uintptr_t offsets = row_bytes | data_ | 64;
    const int64_t worst_offset = 64 - (offsets & -offsets);
    const bool far = cache == Cache::kSecond || terms.rows * row_bytes > kFarTableBytes;
    if (!terms.consecutive && far && worst_offset + bytes > 64 * kLines) last_byte_ = bytes - 1;
  }

  // Asks for the row that lies some way past an entry of the list. `in` is `cache`, which the
  // caller may know as a constant.
  JSEGMENT_INLINE void expect(Cache in, const int32_t* entry) const {
    if (in == Cache::kFirst) expect<3>(entry[rows_ahead_in(Cache::kFirst)]);
    if (in == Cache::kSecond) expect<2>(entry[rows_ahead_in(Cache::kSecond)]);
  }

  const Cache cache;

 private:
  static constexpr int kLines = (kBytes + 63) / 64;

  template <int kLocality>
  JSEGMENT_INLINE void expect(int64_t number) const {
    const uintptr_t row = data_ + number * row_bytes_;
    const auto line = [row](int64_t offset) JSEGMENT_LAMBDA {
      __builtin_prefetch(reinterpret_cast<const void*>(row + offset), 0, kLocality);
    };
    unrolled<kLines>([&](int k)
                         JSEGMENT_LAMBDA { line(k < 2 || k + 1 < kLines ? 64 * k : last_line_); });
    if (kBytes > 16 && last_byte_) line(last_byte_);
  }

  const uintptr_t data_;
  const int64_t row_bytes_, last_line_;
  // Set if a row can reach into one more line, and that is too far away to wait for.
  int64_t last_byte_ = 0;
};

}  // namespace jsegment
