// What instructions work on. A slot holds one value for each row of a chunk. A thread takes a few
// chunks at a time through a tape, each with slots of its own.
#pragma once

#include "cpu/tapes/opcodes.h"
#include "cpu/vectors/simd.h"

namespace jsegment {

// Enough vectors to repay the reading of a slot's offset, and few enough for L1.
constexpr int kSlotBytes = std::max(2 * kVectorBytes, 64), kSlotVectors = kSlotBytes / kVectorBytes;
template <class A>
constexpr int kChunkRows = kSlotBytes / sizeof(A);

template <class A>
using Lanes = Vector<A, kLanes<A>>;
template <class A>
using Ints = Vector<int32_t, kLanes<A>>;

template <class A>
struct SlotOf {
  Lanes<A> vectors[kSlotVectors];
};

// A lane of float holds the bits of an int32, and a lane of double its value. A bool is 0 or 1.
template <class V>
JSEGMENT_INLINE Like<int32_t, V> as_ints(V lanes) {
  if constexpr (sizeof lanes[0] == 4) {
    return (Like<int32_t, V>)lanes;
  } else {
    const V inside = lanes >= INT32_MIN && lanes <= INT32_MAX ? lanes : V{};
    return __builtin_convertvector(inside, Like<int32_t, V>);
  }
}

template <class A>
JSEGMENT_INLINE Lanes<A> from_ints(Ints<A> ints) {
  if constexpr (sizeof(A) == 4) {
    return (Lanes<A>)ints;
  } else {
    return __builtin_convertvector(ints, Lanes<A>);
  }
}

template <class V>
JSEGMENT_INLINE V lane_numbers() {
  V numbers{};
  unrolled<kLanesOf<V>>([&](int i) JSEGMENT_LAMBDA { numbers[i] = i; });
  return numbers;
}

// What a task has for a port of totals: rows, each with the id of the total that it belongs to.
struct Partial {
  char* rows;
  int32_t* ids;
  int64_t count, stride;
  bool is_dense;  // Whether its ids are also the places of its rows.
};

// The runs of one id in a chunk. Each has a row in a Partial.
struct Runs {
  uint32_t starts;  // A bit for each lane.
  char* rows;
};

struct Frame {
  const Port* ports;
  char* const* buffers;
  Partial* partials;  // For each port.
  Runs* runs;         // For each chunk and cursor.
  char* slots;
  int64_t cursors, chunk_bytes;
  int64_t first, end;  // The rows of the chunks.
};

template <class A>
struct Chunk {
  char* slots;
  Runs* runs;
  int64_t first;
  int live;  // The lanes past these repeat the last row.

  JSEGMENT_INLINE SlotOf<A>& operator[](uint32_t offset) const {
    return *reinterpret_cast<SlotOf<A>*>(slots + offset);
  }
};

template <class A, class Body>
JSEGMENT_INLINE void for_chunks(const Frame& frame, const Body& body) {
  Chunk<A> chunk{frame.slots, frame.runs, frame.first, 0};
  const int64_t end = frame.end;
  do {
    chunk.live = std::min<int64_t>(end - chunk.first, kChunkRows<A>);
    body(chunk);
    chunk.slots += frame.chunk_bytes, chunk.runs += frame.cursors;
  } while ((chunk.first += kChunkRows<A>) < end);
}

template <class Body>
JSEGMENT_INLINE void for_vectors(const Body& body) {
  unrolled<kSlotVectors>(body);
}

}  // namespace jsegment
