// Hints to the caches. Their addresses may lie anywhere, since a prefetch never faults.
#pragma once

#include "cpu/simd.h"

namespace jsegment {

// Asks for `bytes` bytes at `base + offset`. Those that are read kOnce do not push other data out
// of the larger caches.
template <bool kOnce = false>
JSEGMENT_INLINE void prefetch(const void* base, int64_t offset, int64_t bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
#pragma GCC unroll 4
  for (int64_t done = 0; done < bytes; done += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + done), 0, kOnce ? 0 : 3);
  }
}

enum class Cache { kNone, kFirst, kSecond };

// Where rows go that are asked for so many early.
constexpr Cache cache_for(int lead) { return lead ? Cache::kFirst : Cache::kNone; }

// Whether `bytes` bytes from the start of some row can reach past so many cache lines.
inline bool can_straddle(const void* matrix, int64_t row_bytes, int64_t bytes, int64_t lines) {
  const uintptr_t offsets = row_bytes | reinterpret_cast<uintptr_t>(matrix) | 64;
  const int64_t worst_offset = 64 - (offsets & -offsets);
  return worst_offset + bytes > 64 * lines;
}

// Asks for `lines` cache lines, from the start of a row of a matrix on.
template <class Count>
JSEGMENT_INLINE void prefetch_row(Cache cache, const void* matrix, int64_t offset, Count lines) {
  const auto line = [=](int64_t k) JSEGMENT_LAMBDA {
    return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(matrix) + offset + 64 * k);
  };
  if (cache == Cache::kFirst) {
    repeat(lines, [&](int64_t k) JSEGMENT_LAMBDA { __builtin_prefetch(line(k), 0, 3); });
  } else if (cache == Cache::kSecond) {
    repeat(lines, [&](int64_t k) JSEGMENT_LAMBDA { __builtin_prefetch(line(k), 0, 2); });
  }
}

// The same for the next K rows of a list, into the first cache or none, with one test for all.
template <int K, class Count>
JSEGMENT_INLINE void prefetch_rows(Cache cache, const void* matrix, const int32_t* list,
                                   int64_t row_bytes, Count lines) {
  if (cache == Cache::kNone) return;
  unrolled<K>([&](int k) JSEGMENT_LAMBDA {
    prefetch_row(Cache::kFirst, matrix, list[k] * row_bytes, lines);
  });
}

// Asks for the line some bytes past an entry of a list, as far as the second cache.
JSEGMENT_INLINE void prefetch_list(const void* entry, int64_t bytes = kListAhead) {
  prefetch_row(Cache::kSecond, entry, bytes, Int<1>{});
}

}  // namespace jsegment
