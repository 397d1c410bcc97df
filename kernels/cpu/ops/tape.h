// Interprets the scalar program of one edge, with edges in the vector lanes. It is free of XLA's
// types. jsegment/_backends/tape.py gives the layout of the words, and the enums their order.
#pragma once

#include <vector>

#include "call.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

enum class Code : int32_t {
  kLoad,
  kStore,
  kProducts,
  kCombine,
  kSelect,  // It has three operands,
  kDiv,
  kPow,
  kMax,
  kMin,
  kLt,
  kLe,
  kEq,  // these have two,
  kSqrt,
  kAbs,
  kFloor,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kSin,
  kCos,
  kErf,  // and these one.
};
enum class Access : int64_t { kRows, kShared, kClamped, kOrZero, kWritten, kSummed };

constexpr int kMostItems = 16, kMostTerms = 8;
constexpr int64_t kMostSlots = 1 << 23;  // More than the longest tape has values.

struct Port {
  Access access;
  int64_t width;
};

struct Tape {
  std::vector<Port> ports;
  std::vector<int32_t> words;
  std::vector<double> factors;
  int64_t slots;
};

// Throws unless the tape keeps to its ports, slots and factors, reads no slot before it is
// written, and stores every column. Gives it with each slot's offset in place of its number.
Tape checked(Tape tape);

// What a port has in one call.
struct Matrix {
  int64_t rows;
  char* data;          // A sum's rows are double.
  const int32_t* ids;  // One for each edge, if the port's access has any.
  char* runs;          // For a sum, room for a row for each edge.
};

// The tape has been checked.
void run_tape(const Tape& tape, Type type, int64_t edges, const std::vector<Matrix>& matrices,
              Pool& pool);

}  // namespace jsegment
