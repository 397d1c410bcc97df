// Moves values between the rows of a port and the lanes of slots.
#include "cpu/tapes/frame.h"
#include "cpu/vectors/combine.h"
#include "cpu/vectors/prefetch.h"
#include "cpu/vectors/transpose.h"

namespace jsegment {
namespace {

template <class A, class To, class From>
JSEGMENT_INLINE void convert_run(To* to, const From* from, int count) {
  if constexpr (std::is_same_v<To, uint8_t>) {
#pragma omp simd
    for (int i = 0; i < count; ++i) to[i] = from[i] != 0;
  } else if constexpr (std::is_same_v<To, int32_t>) {
    for (int i = 0; i < count; ++i) to[i] = std::abs(from[i] + 0.5) < 0x1p31 ? from[i] : 0;
  } else if constexpr (std::is_integral_v<From>) {
#pragma omp simd
    for (int i = 0; i < count; ++i) to[i] = from[i];
  } else {
    for_columns<A>(count, [&](auto lanes, int64_t i) JSEGMENT_LAMBDA {
      store<A, lanes>(to + i, load<A, lanes>(from + i));
    });
  }
}

// Whether its elements have the bits that a lane does.
template <class A>
bool is_plain(Type type) {
  return sizeof(A) == 4 ? type == Type::kF32 || type == Type::kS32 : type == Type::kF64;
}

template <class A, class Body>
JSEGMENT_INLINE void with_elements(Type type, char* data, const Body& body) {
  if (is_plain<A>(type)) return body(reinterpret_cast<A*>(data));
  if (type == Type::kBF16) return body(reinterpret_cast<BFloat16*>(data));
  if (type == Type::kF16) return body(reinterpret_cast<Float16*>(data));
  if (type == Type::kU8) return body(reinterpret_cast<uint8_t*>(data));
  if constexpr (sizeof(A) == 8) {
    if (type == Type::kF32) return body(reinterpret_cast<float*>(data));
    return body(reinterpret_cast<int32_t*>(data));
  }
}

template <class A>
using Bits = decltype(Lanes<A>{} < 0);

// They may be an integer's, which arithmetic on floats would change.
template <class A>
JSEGMENT_INLINE Bits<A> splat_bits(const A* from) {
  using Word = std::decay_t<decltype(Bits<A>{}[0])>;
  return splat<Bits<A>>(load_bits<Word, 1, 1>(from)[0]);
}

// Few columns are transposed a block of 16 bytes at a time, and others a vector at a time.
template <class A>
constexpr int kBlockColumns = kBlockLanes<Lanes<A>>;
template <class A>
bool is_narrow(int columns) {
  return 2 * columns <= kLanes<A>;
}

// It reads whole blocks or vectors, and so perhaps past the columns.
template <class A>
JSEGMENT_INLINE void rows_to_slots(const A* from, const uint32_t* offsets, SlotOf<A>* to,
                                   int count) {
  constexpr int N = kLanes<A>, B = kBlockColumns<A>;
  for (int v = 0; v < kSlotVectors; ++v, offsets += N) {
    Lanes<A> tile[N];
    const auto write = [&](auto size, int column) JSEGMENT_LAMBDA {
      repeat(size, [&](int i) JSEGMENT_LAMBDA {
        if (column + i < count) to[column + i].vectors[v] = tile[i];
      });
    };
    if (is_narrow<A>(count)) {
      for (int column = 0; column < count; column += B) {
        unrolled<B>([&](int i) JSEGMENT_LAMBDA {
          tile[i] = (Lanes<A>)load_blocks(
              [&](int block) JSEGMENT_LAMBDA { return from + column + offsets[block * B + i]; });
        });
        transpose_blocks(tile);
        write(Int<B>{}, column);
      }
      continue;
    }
    for (int column = 0; column < count; column += N) {
      unrolled<N>([&](int i) JSEGMENT_LAMBDA { tile[i] = load<A, N>(from + column + offsets[i]); });
      transpose(tile);
      write(Int<N>{}, column);
    }
  }
}

// Where the lanes have at most two rows, as those of sorted ids do, each column is broadcast.
template <class A>
JSEGMENT_INLINE void two_rows_to_slots(const A* first, const A* last, Ints<A> is_last,
                                       SlotOf<A>* to, int v, int count) {
  const auto chosen = __builtin_convertvector(is_last, Bits<A>);
  for (int i = 0; i < count; ++i) {
    to[i].vectors[v] = (Lanes<A>)(chosen ? splat_bits(last + i) : splat_bits(first + i));
  }
}

// Each lane's row starts `offsets` elements after `first`.
template <class A>
void read_rows(const Instruction& in, const Frame& frame, int64_t first, const uint32_t* offsets,
               bool is_near_end, SlotOf<A>* to) {
  constexpr int G = kChunkRows<A>;
  const Type type = frame.ports[in.port].stored();
  const A* from = reinterpret_cast<A*>(frame.buffers[in.port]);
  alignas(64) A staged[G][kMostItems];
  alignas(64) uint32_t in_order[G];
  if (is_plain<A>(type) && !is_near_end) {
    from += first + in.place;
  } else {
    with_elements<A>(type, frame.buffers[in.port], [&](const auto* data) {
      for (int lane = 0; lane < G; ++lane) {
        convert_run<A>(staged[lane], data + first + in.place + offsets[lane], in.items);
        in_order[lane] = lane * kMostItems;
      }
    });
    from = *staged, offsets = in_order;
  }
  rows_to_slots(from, offsets, to, in.items);
}

// The last offset at which the reads of an instruction stay inside its port.
template <class A>
int64_t last_safe(const Instruction& in, const Port& port) {
  const int unit = is_narrow<A>(in.items) ? kBlockColumns<A> : kLanes<A>;
  return port.rows * port.width - in.place - (in.items + unit - 1) / unit * unit;
}

template <class A>
void load_rows(const Instruction& in, Frame& frame) {
  constexpr int G = kChunkRows<A>;
  const Port& port = frame.ports[in.port];
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    if (port.width == 1 && chunk.live == G) {
      return with_elements<A>(
          port.stored(), frame.buffers[in.port], [&](const auto* data) JSEGMENT_LAMBDA {
            prefetch_list(data + chunk.first);
            convert_run<A>(reinterpret_cast<A*>(&chunk[in.result]), data + chunk.first, G);
          });
    }
    alignas(64) uint32_t offsets[G];
    const uint32_t width = port.width;
#pragma omp simd
    for (int lane = 0; lane < G; ++lane) offsets[lane] = std::min(lane, chunk.live - 1) * width;
    const int64_t first = chunk.first * port.width;
    // The instructions of a port together ask for the next chunk's rows, in their order in memory.
    const int bytes = is_plain<A>(port.stored()) ? sizeof(A) : 2;
    const char* const next = frame.buffers[in.port] + first * bytes;
    for (int done = 0; done < in.items * G * bytes; done += 64) {
      prefetch_list(next, ((frame.end - frame.first) * port.width + in.place * G) * bytes + done);
    }
    const bool is_near_end = first + offsets[G - 1] > last_safe<A>(in, port);
    read_rows(in, frame, first, offsets, is_near_end, &chunk[in.result]);
  });
}

// The ids of the next chunks are not computed yet, but are most likely those of a port as they are.
template <class A>
JSEGMENT_INLINE void prefetch_next(const Instruction& in, const Frame& frame, Chunk<A> chunk) {
  const int64_t first = chunk.first + frame.end - frame.first;
  if (first + kChunkRows<A> > frame.ports[in.terms].rows) return;
  const Port& port = frame.ports[in.port];
  const int64_t bytes = bytes_of(port.stored()), stride = port.width * bytes;
  const int32_t* const ids = reinterpret_cast<int32_t*>(frame.buffers[in.terms]) + first;
  const char* const column = frame.buffers[in.port] + in.place * bytes;
#pragma GCC unroll 8
  for (int lane = 0; lane < kChunkRows<A>; ++lane) prefetch_list(column, ids[lane] * stride);
}

template <class A, bool kFills>
void gather(const Instruction& in, Frame& frame) {
  using I = Ints<A>;
  const Port& port = frame.ports[in.port];
  const I last = splat<I>(int32_t(port.rows - 1)), safe = splat<I>(int32_t(last_safe<A>(in, port)));
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    I ids[kSlotVectors], rows[kSlotVectors];
    alignas(64) uint32_t offsets[kChunkRows<A>];
    unsigned is_near_end = 0, strays = 0;
    for_vectors([&](int v) JSEGMENT_LAMBDA {
      ids[v] = as_ints(chunk[in.operands[0]].vectors[v]);
      const I above = ids[v] < 0 ? I{} : ids[v];
      rows[v] = above > last ? last : above;
      const I offset = rows[v] * int32_t(port.width);
      std::memcpy(offsets + v * kLanes<A>, &offset, sizeof offset);
      is_near_end |= below(safe, offset);
      if constexpr (kFills) strays |= below(rows[v], ids[v]) | below(ids[v], rows[v]);
    });
    SlotOf<A>* const to = &chunk[in.result];
    unsigned others = 0;
    for_vectors([&](int v) JSEGMENT_LAMBDA {
      const I is_end = rows[v] == rows[v][0] || rows[v] == rows[v][kLanes<A> - 1];
      others |= below(~is_end, I{});
    });
    if (others || !is_plain<A>(port.stored())) {
      if (in.terms) prefetch_next<A>(in, frame, chunk);
      read_rows(in, frame, 0, offsets, is_near_end, to);
    } else {
      const A* const from = reinterpret_cast<A*>(frame.buffers[in.port]) + in.place;
      for_vectors([&](int v) JSEGMENT_LAMBDA {
        const uint32_t* const own = offsets + v * kLanes<A>;
        two_rows_to_slots(from + own[0], from + own[kLanes<A> - 1], rows[v] != rows[v][0], to, v,
                          in.items);
      });
    }
    for (int i = 0; strays && i < in.items; ++i) {
      for_vectors([&](int v) JSEGMENT_LAMBDA {
        const auto stays = __builtin_convertvector(ids[v] == rows[v], Bits<A>);
        to[i].vectors[v] = stays ? to[i].vectors[v] : chunk[in.operands[1]].vectors[v];
      });
    }
  });
}

template <class A>
void splat_shared(const Instruction& in, Frame& frame) {
  const A* const shared = reinterpret_cast<A*>(frame.buffers[in.port]);
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    for (int i = 0; i < in.items; ++i) {
      const auto value = (Lanes<A>)splat_bits(shared + in.operands[i]);
      for_vectors([&](int v) JSEGMENT_LAMBDA { (&chunk[in.result])[i].vectors[v] = value; });
    }
  });
}

template <class A>
void row_numbers(const Instruction& in, Frame& frame) {
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    for (int i = 0; i < in.items * kSlotVectors; ++i) {
      const int v = i % kSlotVectors, last = chunk.live - 1;
      const Ints<A> lanes = lane_numbers<Ints<A>>() + v * kLanes<A>;
      (&chunk[in.result])[i / kSlotVectors].vectors[v] =
          from_ints<A>((lanes > last ? last : lanes) + int32_t(chunk.first));
    }
  });
}

// Calls body(lane, first column, a vector of columns of its row), a range of columns at a time, and
// in the order of the lanes. The last vector may have more columns than there are.
template <class A, class Body>
JSEGMENT_INLINE void slots_to_rows(Chunk<A> chunk, const uint32_t* from, int count,
                                   const Body& body) {
  constexpr int N = kLanes<A>, B = kBlockColumns<A>;
  Lanes<A> tile[N];
  const auto read = [&](auto size, int column, int v) JSEGMENT_LAMBDA {
    repeat(size, [&](int i) JSEGMENT_LAMBDA {
      tile[i] = chunk[column + i < count ? from[column + i] : 0].vectors[v];
    });
  };
  if (N == B || count > B) {
    for (int column = 0; column < count; column += N) {
      for (int v = 0; v < kSlotVectors; ++v) {
        read(Int<N>{}, column, v);
        transpose(tile);
        unrolled<N>([&](int i) JSEGMENT_LAMBDA { body(v * N + i, column, tile[i]); });
      }
    }
    return;
  }
  for (int v = 0; v < kSlotVectors; ++v) {
    read(Int<B>{}, 0, v);
    transpose_blocks(tile);
    Vector<A, B> blocks[B][N / B];
    unrolled<B>([&](int i) JSEGMENT_LAMBDA { std::memcpy(blocks[i], &tile[i], sizeof *tile); });
    unrolled<N>([&](int i) JSEGMENT_LAMBDA { body(v * N + i, 0, blocks[i % B][i / B]); });
  }
}

template <class A>
void store_rows(const Instruction& in, Frame& frame) {
  constexpr int G = kChunkRows<A>;
  const Port& port = frame.ports[in.port];
  const int unit = in.items > kBlockColumns<A> ? kLanes<A> : kBlockColumns<A>;
  const bool is_direct = is_plain<A>(port.stored()) && in.items % unit == 0;
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    const int64_t first = chunk.first * port.width + in.place;
    if (port.width == 1) {
      return with_elements<A>(
          port.stored(), frame.buffers[in.port], [&](auto* data) JSEGMENT_LAMBDA {
            convert_run<A>(data + first, reinterpret_cast<A*>(&chunk[in.operands[0]]), chunk.live);
          });
    }
    alignas(64) A staged[G][kMostItems];
    const bool stages = !is_direct || chunk.live < G;
    A* const to = stages ? *staged : reinterpret_cast<A*>(frame.buffers[in.port]) + first;
    const int64_t stride = stages ? kMostItems : port.width;
    slots_to_rows(chunk, in.operands, in.items,
                  [&](int lane, int column, auto row) JSEGMENT_LAMBDA {
                    std::memcpy(to + lane * stride + column, &row, sizeof row);
                  });
    if (!stages) return;
    with_elements<A>(port.stored(), frame.buffers[in.port], [&](auto* data) {
      for (int lane = 0; lane < chunk.live; ++lane) {
        convert_run<A>(data + first + lane * port.width, staged[lane], in.items);
      }
    });
  });
}

// The last lane of `before`, and then all but the last of `own`.
template <class V, size_t... kLane>
JSEGMENT_INLINE V shifted(V before, V own, std::index_sequence<kLane...>) {
  return shuffle<(kLane + sizeof...(kLane) - 1)...>(before, own);
}

// Gives each run of one id a row of the task's Partial. Lanes past the last row get id -1.
template <class A>
void begin(const Instruction& in, Frame& frame) {
  constexpr int G = kChunkRows<A>, N = kLanes<int32_t>;
  Partial& partial = frame.partials[in.port];
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    alignas(64) int32_t ids[G];
    for_vectors([&](int v) JSEGMENT_LAMBDA {
      const Ints<A> given = as_ints(chunk[in.operands[0]].vectors[v]);
      const Ints<A> live = lane_numbers<Ints<A>>() + v * kLanes<A> < chunk.live ? given : -1;
      std::memcpy(ids + v * kLanes<A>, &live, sizeof live);
    });
    auto own = splat<Vector<int32_t, N>>(~ids[0]);
    Runs runs{0, partial.rows + partial.count * partial.stride * sizeof(A)};
    unrolled<G / N>([&](int v) JSEGMENT_LAMBDA {
      const auto before =
          shifted(own, load<int32_t, N>(ids + v * N), std::make_index_sequence<N>{});
      own = load<int32_t, N>(ids + v * N);
      const unsigned starts = below(own, before) | below(before, own);
      compress(partial.ids + partial.count, own, starts);
      partial.count += __builtin_popcount(starts);
      runs.starts |= starts << v * N;
    });
    chunk.runs[in.terms] = runs;
  });
}

// Where runs are few, each is folded across the lanes.
template <class A, class Combine>
JSEGMENT_INLINE void fold_runs(const Instruction& in, Chunk<A> chunk, uint32_t starts, A* to,
                               int64_t stride) {
  using V = Lanes<A>;
  constexpr int B = kBlockColumns<A>;
  const V identity = splat<V>(Combine::template kIdentity<A>);
  for (; starts; to += stride) {
    const A from = __builtin_ctz(starts);
    starts &= starts - 1;
    const A until = starts ? __builtin_ctz(starts) : kChunkRows<A>;
    for (int column = 0; column < in.items; column += B) {
      V tile[B];
      unrolled<B>([&](int i) JSEGMENT_LAMBDA {
        const SlotOf<A>& slot = chunk[column + i < in.items ? in.operands[column + i] : 0];
        for_vectors([&](int v) JSEGMENT_LAMBDA {
          const V lanes = lane_numbers<V>() + A(v * kLanes<A>);
          const auto inside = lanes >= from && lanes < until;
          tile[i] = v == 0   ? (inside ? slot.vectors[0] : identity)
                    : inside ? Combine::apply(tile[i], slot.vectors[v])
                             : tile[i];
        });
      });
      const V folded = fold_columns<Combine>(tile);
      std::memcpy(to + column, &folded, B * sizeof(A));
    }
  }
}

template <class A, class Combine>
void scatter_with(const Instruction& in, Frame& frame) {
  const int64_t stride = frame.partials[in.port].stride;
  const int most_folded = in.items > kBlockColumns<A> ? kFoldedWideRuns : kFoldedNarrowRuns;
  for_chunks<A>(frame, [&](Chunk<A> chunk) JSEGMENT_LAMBDA {
    const uint32_t starts = chunk.runs[in.terms].starts;
    A* const rows = reinterpret_cast<A*>(chunk.runs[in.terms].rows) + in.place;
    if (__builtin_popcount(starts) <= most_folded) {
      return fold_runs<A, Combine>(in, chunk, starts, rows, stride);
    }
    slots_to_rows(
        chunk, in.operands, in.items, [&](int lane, int column, auto row) JSEGMENT_LAMBDA {
          A* const to = rows + (__builtin_popcount(starts << (31 - lane)) - 1) * stride + column;
          if (!(starts >> lane & 1))
            row = Combine::apply(load<A, kLanesOf<decltype(row)>>(to), row);
          std::memcpy(to, &row, sizeof row);
        });
  });
}

template <class A>
void scatter(const Instruction& in, Frame& frame) {
  switch (frame.ports[in.port].access) {
    case Access::kMax: return scatter_with<A, Max>(in, frame);
    case Access::kMin: return scatter_with<A, Min>(in, frame);
    default: return scatter_with<A, Sum>(in, frame);
  }
}

template <class A>
void add_as(Opcodes& opcodes) {
  opcodes.push_back({"load", Form::kLoad, 0, load_rows<A>});
  opcodes.push_back({"gather", Form::kGather, 1, gather<A, false>});
  opcodes.push_back({"gather_or_fill", Form::kGather, 2, gather<A, true>});
  opcodes.push_back({"splat", Form::kSplat, 0, splat_shared<A>});
  opcodes.push_back({"row_number", Form::kLanewise, 0, row_numbers<A>});
  opcodes.push_back({"store", Form::kStore, 0, store_rows<A>});
  opcodes.push_back({"begin", Form::kBegin, 0, begin<A>});
  opcodes.push_back({"scatter", Form::kScatter, 0, scatter<A>});
}

}  // namespace

void add_transfers(bool wide, Opcodes& opcodes) {
  (wide ? add_as<double> : add_as<float>)(opcodes);
}

}  // namespace jsegment
