// What each edge contributes: the product of the job's operands and its factor.
#pragma once

#include <algorithm>

#include "cpu/edges/heads.h"
#include "cpu/edges/probes.h"
#include "cpu/edges/rows.h"

namespace jsegment {

// Computes the terms of at most rows_in_buffer(job.width) edges, and returns them as a dense
// matrix: in place in an operand, or at `to`.
template <class A>
const A* compute_terms(const Job& job, const Block& block, A* to);

// Whether a sorted reduction holds a stream of such rows in registers, and sums them in pieces.
template <class A>
bool fits_registers(int64_t width) {
  return width <= kUnrolledVectors * kLanes<A>;
}

template <class A>
int rows_ahead(int64_t width) {
  return std::clamp<int64_t>(kStreamAhead / (width * sizeof(A)), kRowsAhead / 4, 2 * kRowsAhead);
}

// How a loop finds the weight for a vector of a row.
enum class Weights { kNone, kOne, kEachHead };

// Terms as a reduction reads them: row i is at data + list[i] * stride, times its weights.
template <class A>
struct Terms {
  const void* data;
  Type type;
  int64_t stride;
  const int32_t* list;
  bool consecutive;
  int size;
  const A* weights;  // Null, or `heads` for each row.
  int heads, head_width;
  const int32_t* groups;
  uint32_t rows;                   // The list's entries should be below this.
  const Probes* probes = nullptr;  // Only a sweep is given any.

  // All but the first `count`, whose list then no longer starts at 0.
  Terms after(int count) const {
    Terms rest = *this;
    rest.list += count;
    rest.groups += count;
    rest.size -= count;
    if (weights) rest.weights += count * heads;
    return rest;
  }

  // Prefetches the lists, some way past entry i. One call in kPiece entries covers them.
  JSEGMENT_INLINE void expect_lists(int64_t i, bool one_weight) const {
    prefetch_list(list + i);
    prefetch_list(groups + i);
    if (one_weight) prefetch_list(weights + i);
  }

  // Combines wide row i into `total`, and prefetches the row `lead` further on. visit(address) is
  // called for each cache line of the total.
  template <class Combine, class T, bool kWeighted, class Visit>
  JSEGMENT_INLINE void combine_into(A* total, int64_t width, int64_t i, int lead,
                                    const Visit& visit) const {
    const T* row = static_cast<const T*>(data) + list[i] * stride;
    const int64_t next = (int64_t{list[i + lead]} - list[i]) * stride * sizeof(T);
    const int64_t span = kWeighted ? head_width : width;
    for (int head = 0; head < (kWeighted ? heads : 1); ++head, total += span, row += span) {
      const A weight = kWeighted ? weights[i * heads + head] : 1;
      const auto expect = [&](int64_t c) JSEGMENT_LAMBDA {
        prefetch(row + c, next, 1);
        visit(total + c);
      };
      const auto add = [&](auto lanes, int64_t c) JSEGMENT_LAMBDA {
        auto term = load<A, lanes>(row + c);
        if constexpr (kWeighted) term *= weight;
        store<A, lanes>(total + c, Combine::apply(load<A, lanes>(total + c), term));
      };
      constexpr int N = kLanes<A>, kLine = 64 / sizeof(A);
      int64_t done = 0;
      for (; done + kLine <= span; done += kLine) {
        expect(done);
        unrolled<kLine / N>([&](int k) JSEGMENT_LAMBDA { add(Int<N>{}, done + k * N); });
      }
      if (done == span) continue;
      expect(done);
      for_columns<A>(span - done,
                     [&](auto lanes, int64_t c) JSEGMENT_LAMBDA { add(lanes, done + c); });
    }
  }
};

// Whether each edge's row is at the end that is not its group.
inline bool reads_other_end(const Job& job) {
  return job[kIndices] && job.by_ids() == job[kTable].present;
}

inline bool sums_gathered(const Job& job) {
  return job.op == Op::kSum && !job.has_factor() && reads_other_end(job);
}

// Hands a block to a reduction. Gathered rows and their weights go straight into its loop. Any
// other term is first computed into a buffer, which needs no loop of its own for each kind.
template <class A>
class TermReader {
 public:
  explicit TermReader(const Job& job, bool for_sweep = false)
      : job_(job),
        probes_(for_sweep && sizeof(A) == sizeof(float) ? Probes(job) : Probes()),
        in_table_(probes_ ? job.by_ids() : job[kTable].present),
        source_(job[probes_.are_rows() ? kProbe
                    : in_table_        ? kTable
                                       : kSegments]) {
    if (probes_) return;
    const bool fills_vector = job.width >= kLanes<A>;
    // Scalars, and narrow rows that must be widened, do better side by side in a buffer. But a sum
    // that gathers them has loops of its own.
    const bool has_loop = fills_vector || sums_gathered(job)
                              ? accumulates_in<A>(source_.type)
                              : job.width > 1 && source_.type == kTypeOf<A>;
    fused_ = source_ && !job.has_factor() && has_loop;
    if (!job[kWeights]) return;
    const int64_t head = job.head_width;
    const bool one_head = job.column / head == (job.column + job.width - 1) / head;
    // Other rows may be taken a head at a time, which needs wider ones.
    const bool usual = std::is_same_v<A, float> && fits_registers<A>(job.width);
    const int64_t narrowest = usual ? 2 : kNarrowestLoopedHead;
    const bool spreads = fills_vector || (usual && source_.type == Type::kF32);
    const bool whole =
        spreads && head >= narrowest && job.column % head == 0 && job.width % head == 0;
    fused_ = fused_ && job.op == Op::kSum && std::is_floating_point_v<A> && (one_head || whole);
    heads_ = one_head ? 1 : job.width / head;
  }

  // Whether terms only point at their rows, through the one list that is not their groups.
  bool only_points() const {
    return probes_ || (fused_ && (!job_[kIndices] || reads_other_end(job_)));
  }

  // The most edges in a block of such terms. Past kBlock, they must need no buffer and no list of
  // their edges.
  int longest_block() const {
    const Array& weights = job_[kWeights];
    const bool buffers = weights && !in_place<A>(weights, Index::from(0), 1);
    return job_[kIndices] && !buffers ? kLongBlock : kBlock;
  }

  // Calls body(Terms<A>) on consecutive parts of the block.
  template <class Body>
  void for_parts(const Block& block, const Body& body) {
    if (block.size > kBlock) return body(gathered(block));
    const bool gathers = fused_ && !(in_table_ ? block.row : block.segment).consecutive;
    const int longest = gathers || fits_registers<A>(job_.width) ? kBlock : kLap;
    block.split(std::min(longest, rows_in_buffer(fused_ ? heads_ : job_.width)),
                [&](const Block& part) { body(fused_ ? gathered(part) : computed(part)); });
  }

 private:
  Terms<A> gathered(const Block& part) {
    const Index rows = in_table_ ? part.row : part.segment;
    const A* weights = nullptr;
    if (Array array = job_[kWeights]) {
      array.data += job_.column / job_.head_width * bytes_of(array.type);
      weights = fetch(array, part.edge, part.size, heads_, buffer_.data);
      const bool overread = heads_ > 1 && part.edge[part.size - 1] + kWeightsAhead >= job_.edges;
      if (overread && weights != buffer_.data)
        weights = std::copy_n(weights, part.size * heads_, buffer_.data) - part.size * heads_;
    }
    const char* data = source_.data + rows.first * source_.row_bytes();
    const int head_width = job_.width / heads_;
    const int64_t length = !in_table_       ? job_.num_segments
                           : job_[kIndices] ? job_.table_rows
                                            : job_.edges;
    return {data,
            source_.type,
            source_.stride,
            rows.list,
            rows.consecutive,
            part.size,
            weights,
            heads_,
            head_width,
            part.groups(job_),
            static_cast<uint32_t>(length),
            probes_ ? &probes_ : nullptr};
  }

  Terms<A> computed(const Block& part) {
    const A* data = compute_terms(job_, part, buffer_.data);
    const int width = job_.width;
    return {data,    kTypeOf<A>, width, Index::from(0).list, true,  part.size,
            nullptr, 1,          width, part.groups(job_),   kBlock};
  }

  const Job& job_;
  const Probes probes_;
  const bool in_table_;  // Whether the source is read at the table's end of each edge.
  const Array source_;
  bool fused_ = true;
  int heads_ = 1;
  Buffer<A> buffer_;
};

}  // namespace jsegment
