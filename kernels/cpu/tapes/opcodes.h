// The list of opcodes. An opcode's number is its place there, and Python reads the names from it.
#pragma once

#include "cpu/tapes/tape.h"

namespace jsegment {

// What an instruction's fields and operands are. Results go to `items` slots from `result` on.
enum class Form {
  kLanewise,  // `arity` slots for each item.
  kSplat,     // A shared value for each item.
  kProducts,  // For each item: a start, `terms` slots, and as many slots that multiply them.
  kWeighted,  // The same, but shared values multiply them.
  kCombine,   // `terms` slots that multiply, and then for each item a start and `terms` slots.
  kMatmul,    // kZero or `result` as the start, and `terms` slots. The matrix starts at `place`,
              // and has a row of its port for each term.
  kMatmulT,   // The same, with a row for each item.
  kOuter,     // `terms` slots for the rows of a gradient from `place` on, and one for each column.
  kLoad,      // No operands. `place` is the first column here and below.
  kGather,    // The ids, and if `arity` is 2 the value for those that are out of range.
              // `terms` is 0, or a port of ids to prefetch by.
  kStore,     // A slot for each item.
  kBegin,     // The ids of cursor number `terms`.
  kScatter,   // A slot for each item, which goes where cursor number `terms` points.
};

constexpr int kMostItems = 16, kMostTerms = 8;
// The gradient of a matrix is taken in tiles of this size.
constexpr int kOuterRows = 8, kOuterColumns = 32;

struct Opcode {
  const char* name;
  Form form;
  int arity;
  void (*run)(const Instruction&, Frame&);
};
using Opcodes = std::vector<Opcode>;

// Each file adds those that it implements, for lanes of float or of double.
void add_functions(bool wide, Opcodes& opcodes);
void add_products(bool wide, Opcodes& opcodes);
void add_transfers(bool wide, Opcodes& opcodes);

const Opcodes& opcodes(bool wide);

}  // namespace jsegment
