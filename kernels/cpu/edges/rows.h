// Moves rows between the caller's arrays and small dense buffers of the accumulator's type.
#pragma once

#include "call.h"
#include "cpu/edges/reader.h"
#include "cpu/vectors/prefetch.h"

namespace jsegment {

// The slack lets a loop read whole vectors past the last element.
template <class A>
struct alignas(64) Buffer {
  A data[kElements + kSlack];
};

inline int rows_in_buffer(int64_t width) {
  return width * kBlock <= kElements ? kBlock : kElements / width;
}

template <class A>
constexpr Type kTypeOf = std::is_same_v<A, float>    ? Type::kF32
                         : std::is_same_v<A, double> ? Type::kF64
                                                     : Type::kS32;

// Calls body(T{}) with the stored type, where A is that type's own accumulator.
template <class A, class Body>
JSEGMENT_INLINE void with_stored(Type type, const Body& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (type == Type::kBF16) return body(BFloat16{});
    if (type == Type::kF16) return body(Float16{});
  }
  body(A{});
}

template <class A>
bool accumulates_in(Type type) {
  return type == kTypeOf<A> || (std::is_same_v<A, float> && bytes_of(type) == 2);
}

// The rows themselves if they already lie densely in type A, else null.
template <class A>
A* in_place(const Array& array, Index rows, int64_t width) {
  const bool dense = rows.consecutive && array.stride == width && array.type == kTypeOf<A>;
  return dense ? array.as<A>() + rows.first * width : nullptr;
}

// Returns `size` rows as a dense matrix: in place, or copied to `buffer`.
template <class A>
const A* fetch(const Array& array, Index rows, int size, int64_t width, A* buffer);

// Writes a dense matrix to `size` rows.
template <class A>
void deposit(const Array& array, Index rows, int size, int64_t width, const A* values);

// Writes a job's results, and its fill to the rows that have none.
template <class A>
class Output {
 public:
  explicit Output(const Job& job);

  A fill_value() const { return fill_; }
  void fill(Range rows) const;

  // Fills the rows of `range` that an increasing list leaves out.
  void fill_between(Range range, Index rows, int size) const;
  // The same, and perhaps the others.
  void fill_around(Range range, Index rows, int size) const;

  // Scales each row of `totals` by its count, in place, and writes it.
  void finish(Index rows, int size, A* totals, const int32_t* counts) const;

  // Writes a row for each edge of the block that was read from `edges`, and fills the padding.
  // term(part, to) returns the rows for a part of the block, and may put them at `to`.
  template <class Term>
  void per_edge(Range edges, const Block& block, const Term& term) const {
    if (block.size < edges.size()) fill_around(edges, block.edge, block.size);
    Buffer<A> buffer;
    block.split(rows_in_buffer(width_), [&](const Block& part) {
      A* direct = in_place<A>(out_, part.edge, width_);
      const A* values = term(part, direct ? direct : buffer.data);
      if (values != direct) deposit(out_, part.edge, part.size, width_, values);
    });
  }

 private:
  const Array out_;
  const int64_t width_;
  const Scale scale_;
  A fill_ = 0;
};

}  // namespace jsegment
