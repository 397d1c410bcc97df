// Reads ids and indices a block at a time and drops the padding. Every other kernel addresses
// memory only through a Block, so only this file, sorted_copy.cc, sweep.h and cursor.h must
// distrust their values.
#pragma once

#include <vector>

#include "call.h"
#include "cpu/tuning.h"

namespace jsegment {

// Some rows of a matrix: first + list[i], for i from 0.
struct Index {
  const int32_t* list;
  int64_t first;
  bool consecutive;

  static Index from(int64_t first);
  static Index of(const int32_t* list) { return {list, 0, false}; }
  int64_t operator[](int i) const { return first + list[i]; }
  Index after(int i) const { return consecutive ? from(first + i) : of(list + i); }
};

// Edges that count, with the table row and the segment of each.
struct Block {
  int size;
  Index edge, row, segment;

  const int32_t* groups(const Job& job) const { return (job.by_ids() ? segment : row).list; }

  // Calls body(Block) on consecutive parts of at most `limit` edges.
  template <class Body>
  void split(int limit, const Body& body) const {
    for (int i = 0; i < size; i += limit) {
      body(Block{size - i < limit ? size - i : limit, edge.after(i), row.after(i),
                 segment.after(i)});
    }
  }
};

// A list of the kernels' own, as an operand.
inline Array list_at(const int32_t* list) {
  return {reinterpret_cast<char*>(const_cast<int32_t*>(list)), 1, Type::kS32, true};
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Whether every entry is in the range. It reads up to kSlack more.
bool all_within(const int32_t* list, int size, Range range);

// Whether each entry is one more than the last.
bool counts_up(const int32_t* list, int size);

// Guesses whether a list's entries are close together, as sorted ids are.
inline bool is_near(const int32_t* list, uint32_t size) {
  return size && static_cast<uint32_t>(list[size - 1] - list[0]) < size &&
         static_cast<uint32_t>(list[size / 2] - list[0]) < size;
}

class EdgeReader {
 public:
  // Keeps the edges whose group is owned.
  EdgeReader(const Job& job, Range owned);
  explicit EdgeReader(const Job& job) : EdgeReader(job, {0, job.groups()}) {}

  // The edges from `position` to `end`, or the first kBlock of them. Valid until the next read.
  Block read(int64_t position, int64_t end);

  // As many of those edges as can be read where they lie, which may be none. It keeps the padding,
  // whose ids and indices may be anything.
  Block read_unchecked(int64_t position, int64_t end) const;

  // Prefetches for a read at `position`, which may be past the end.
  void expect(int64_t position) const;

 private:
  const Job& job_;
  Range segments_, rows_;
  alignas(64) int32_t edge_[kBlock + kSlack], row_[kBlock + kSlack], segment_[kBlock + kSlack];
};

// The runs of equal values in a list.
struct Runs {
  int count;
  alignas(64) int32_t group[kBlock + kSlack];
  alignas(64) int32_t start[kBlock + kSlack];  // One more entry holds the list's size.

  // Returns false if the list ever decreases.
  bool find(const int32_t* list, int size);
};

// Whether the groups of the first few edges are in order.
bool starts_sorted(const Job& job);

// Whether the first block keeps to a few rows at one end, kIds or kIndices, as sorted edges do.
bool starts_near(const Job& job, Role end);

// Splits the groups into `count` ranges with about as many edges each, judging by a sample.
// Each starts at a multiple of `unit`.
std::vector<Range> share_groups(const Job& job, int64_t count, int64_t unit = 1);

}  // namespace jsegment
