// A tape is the scalar program of one row, which runs with rows in the vector lanes. This is free
// of XLA's types. jsegment/_backends/tape.py describes the format, and mirrors Access and the
// structs.
#pragma once

#include <string>
#include <vector>

#include "call.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

// The first three are operands of the call, and the others are its results.
enum class Access : int64_t { kRows, kTable, kShared, kWritten, kSum, kMax, kMin, kGradient };

// A matrix that a tape reads or writes.
struct Port {
  Access access;
  int64_t type, rows, width;
  int64_t part = 0, parts = 1;  // An operand may hold several such matrices, one after the other.

  Type stored() const { return static_cast<Type>(type); }
};

struct Header {
  int32_t opcode, items, terms, result, port, place;
};

struct Frame;
struct Instruction : Header {
  const uint32_t* operands;  // Byte offsets of slots, or numbers of shared values.
  const void* factors;
  bool is_bare;  // Whether its sums start from zero, and have a scale of 1.
  void (*run)(const Instruction&, Frame&);
};

struct Tape {
  bool wide;  // Whether the lanes are double.
  int64_t rows, task_rows, slots;
  std::vector<Port> ports;
  std::vector<Header> headers;
  std::vector<uint32_t> operands;
  std::vector<double> factors;
};

constexpr int64_t kMostSlots = 1 << 20, kMostTaskRows = 1 << 18;
constexpr int kOne = 0, kZero = 1;  // These slots hold 1, and -0, which changes no sum.

// A tape that keeps to its ports, slots and factors, reads no slot before it is written, and stores
// every column. The interpreter trusts it.
class CheckedTape {
 public:
  explicit CheckedTape(Tape tape);  // Or throws.
  CheckedTape(const CheckedTape&) = delete;

  const Tape& tape() const { return tape_; }
  const std::vector<Instruction>& instructions() const { return instructions_; }
  const std::vector<int32_t>& cursors() const { return cursors_; }  // The port of each.

 private:
  friend class Checker;
  Tape tape_;
  std::vector<float> narrow_factors_;
  std::vector<Instruction> instructions_;
  std::vector<int32_t> cursors_;
};

// There is a buffer of the right size for each port.
void run_tape(const CheckedTape& tape, const std::vector<char*>& buffers, Pool& pool);

// Their names in order, each followed by a space.
const std::string& opcode_names();

}  // namespace jsegment
