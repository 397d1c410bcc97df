// Finds the rows of a sweep some pieces early, and prefetches them. Its list need not have been
// checked.
#pragma once

#include <algorithm>

#include "cpu/prefetch.h"
#include "cpu/terms.h"

namespace jsegment {

// Works out the addresses of rows a vector at a time, which takes that work out of the loop.
class RowAddresses {
 public:
  // Those of the next few pieces. As a member, it would keep the others out of the registers.
  using Ring = uint64_t[2 * kAhead];

  JSEGMENT_INLINE RowAddresses(const char* data, uint32_t row_bytes, const int32_t* list)
      : data_(reinterpret_cast<uintptr_t>(data)), row_bytes_(row_bytes), list_(list) {}

  // The place of the piece that starts at entry i of the list.
  static JSEGMENT_INLINE uint64_t* of(int64_t i, Ring& ring) { return ring + i % std::size(ring); }

  // Fills that place.
  JSEGMENT_INLINE const uint64_t* find(int64_t i, Ring& ring) const {
    uint64_t* to = of(i, ring);
    unrolled<kPiece / 4>([&](int k) JSEGMENT_LAMBDA {
      const auto rows = load_bits<uint32_t, 4, 4>(list_ + i + 4 * k);
      const Vector<uint64_t, 4> addresses = data_ + long_products(rows, row_bytes_);
      std::memcpy(to + 4 * k, &addresses, sizeof addresses);
    });
    return to;
  }

 private:
  const uint64_t data_;
  const uint32_t row_bytes_;
  const int32_t* const list_;
};

// How a row is prefetched.
struct Hints {
  Cache cache;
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
      : hints(terms.consecutive ? for_stream() : for_table(data, terms.rows, row_bytes, bytes)),
        first_(terms.consecutive ? kStreamAhead : 0),
        last_byte_(first_ + bytes - 1),
        last_line_(std::min(first_ + 64 * (kLines - 1), last_byte_)) {}

  // Calls body(hints), with constants.
  template <class Body>
  JSEGMENT_INLINE void with_hints(const Body& body) const {
    if (hints.cache == Cache::kNone) return body(Hints{Cache::kNone, false});
    const auto into = [&](Cache cache) JSEGMENT_LAMBDA {
      kBytes > 16 && hints.straddles ? body(Hints{cache, true}) : body(Hints{cache, false});
    };
    if (kMayPreferSecondCache && hints.cache == Cache::kSecond) return into(Cache::kSecond);
    into(Cache::kFirst);
  }

  // `known` is `hints`.
  JSEGMENT_INLINE void expect(Hints known, uint64_t address) const {
    const void* row = reinterpret_cast<const void*>(address);
    prefetch_row(known.cache, row, first_, Int<kLines - 1>{});
    prefetch_row(known.cache, row, last_line_, Int<1>{});
    if (known.straddles) prefetch_row(known.cache, row, last_byte_, Int<1>{});
  }

  const Hints hints;

 private:
  static constexpr int kLines = (kBytes + 63) / 64;

  static JSEGMENT_INLINE Hints for_stream() {
    return {kBytes < kStreamedRowBytes ? Cache::kFirst : Cache::kNone, false};
  }

  static JSEGMENT_INLINE Hints for_table(const char* data, int64_t rows, int64_t row_bytes,
                                         int64_t bytes) {
    const Cache cache = cache_for_gather(rows * row_bytes, kBytes);
    const uintptr_t offsets = row_bytes | reinterpret_cast<uintptr_t>(data) | 64;
    const int64_t worst_offset = 64 - (offsets & -offsets);
    const bool far = cache == Cache::kSecond || rows * row_bytes > kFarTableBytes;
    return {cache, kBytes > 16 && far && worst_offset + bytes > 64 * kLines};
  }

  const int64_t first_, last_byte_, last_line_;
};

}  // namespace jsegment
