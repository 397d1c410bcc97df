// Scratch memory, and cheaper first writes to large buffers.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jsegment {

constexpr int64_t kCacheLine = 64;

inline int64_t whole_lines(int64_t bytes) { return (bytes + kCacheLine - 1) & -kCacheLine; }

// Most of the time to write a fresh buffer goes to page faults, and huge pages have 512 times
// fewer. It is only advice, so a refusal is no error.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < static_cast<int64_t>(2 * kHugePage)) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// The tests set this, since no sanitizer that can run beside XLA sees a read of memory that was
// never written. The byte makes a huge float, a negative id, and a count that is about to carry.
inline const bool poisons_scratch = std::getenv("JSEGMENT_POISON_SCRATCH");
constexpr int kPoison = 0xfe;

// An uninitialised array on a cache-line boundary. Pages that are never touched cost nothing, and
// a small array needs no allocation.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t size)
      : block_(size * sizeof(T) > sizeof small_ ? ::operator new(size * sizeof(T) + kCacheLine)
                                                : nullptr) {
    if (poisons_scratch) std::memset(static_cast<void*>(get()), kPoison, size * sizeof(T));
  }
  ~Scratch() { ::operator delete(block_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  T* get() const {
    const auto address = reinterpret_cast<uintptr_t>(block_ ? block_ : small_);
    return reinterpret_cast<T*>((address + kCacheLine - 1) & -kCacheLine);
  }

 private:
  void* block_;
  alignas(kCacheLine) mutable char small_[2048];
};

}  // namespace jsegment
