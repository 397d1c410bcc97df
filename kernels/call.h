// One kernel call, free of XLA's types. jsegment/_backends/spec.py explains every name here and
// gives the enums their order.
#pragma once

#include <cstdint>

namespace jsegment {

// Raise it, and LAYOUT_VERSION in jsegment/_backends/native.py, with any change to the enums, to
// Spec or to what the libraries export.
constexpr int64_t kLayoutVersion = 7;

enum class Type : int32_t { kF32, kF64, kBF16, kF16, kS32, kS64, kS8, kS16, kU8, kU16, kU32, kU64 };
enum class Slot : int32_t { kTable, kWeights, kSegments };
enum class Op : int32_t { kSum, kProd, kMax, kMin, kCumsum, kOthers, kRank, kMoments, kTop };
enum class Scale : int32_t { kNone, kMean, kSqrtN, kRms };
enum class Factor : int32_t { kNone, kTie, kFirst, kPosition, kDeviation, kSquare, kExp };

enum Role : int32_t {
  kIds,
  kIdsOrder,
  kIndices,
  kIndicesOrder,
  kTable,
  kWeights,
  kSegments,
  kProbe,
  kProbeWeights,
  kCenter,
  kOffset,
  kFill,
  kMask,
  kOut,
  kRoles
};

constexpr int64_t bytes_of(Type type) {
  constexpr int8_t kBytes[] = {4, 8, 2, 2, 4, 8, 1, 2, 1, 2, 4, 8};
  return kBytes[static_cast<int>(type)];
}

// A row-major matrix. An operand that was not passed is false.
struct Array {
  char* data = nullptr;
  int64_t stride = 0;  // Elements from one row to the next.
  Type type = Type::kF32;
  bool present = false;

  explicit operator bool() const { return present; }
  int64_t row_bytes() const { return stride * bytes_of(type); }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// The attribute `spec` of the custom call.
struct Spec {
  int64_t version;
  int64_t roles;  // Bit r is set if the operand with Role r is passed.
  int64_t slot, op, scale, factor, reverse, exclusive, shrinks;
  int64_t batch_rank, edges, table_rows, num_segments, width, heads, depth;
};

// One example of the batch, or a range of its columns.
struct Job {
  Array arrays[kRoles];
  Slot slot;
  Op op;
  Scale scale;
  Factor factor;
  bool reverse, exclusive;
  double tolerance;
  bool shrinks;  // Whether the tolerance is multiplied by min(1, |center|).
  int64_t edges, table_rows, num_segments;
  int64_t depth;          // Rows of the result for each segment, with Op::kTop.
  int64_t column, width;  // The columns in hand. Arrays other than weights start at `column`.
  int64_t head_width;     // Columns that share one weight.

  const Array& operator[](Role role) const { return arrays[role]; }

  // Whether a term is more than the product of its rows and its weights.
  bool has_factor() const { return factor != Factor::kNone || arrays[kMask]; }

  // The index that a reduction groups by, and the rows of the result.
  bool by_ids() const { return slot == Slot::kSegments || !arrays[kIndices]; }
  int64_t groups() const { return by_ids() ? num_segments : table_rows; }
  // The rows at the other end of the edges.
  int64_t others() const {
    return !arrays[kIndices] ? edges : by_ids() ? table_rows : num_segments;
  }
  bool reduces() const {
    return slot == Slot::kSegments || (slot == Slot::kTable && arrays[kIndices]);
  }
};

struct Call {
  Job first;
  int64_t examples;
  int64_t batch_rank;
  const int64_t* dimensions[kRoles];  // A batch dimension of 1 broadcasts.
  int64_t example_bytes[kRoles];

  Job example(int64_t number) const {
    Job job = first;
    if (number == 0) return job;
    int64_t steps[kRoles];
    for (int role = 0; role < kRoles; ++role) steps[role] = example_bytes[role];
    for (int64_t axis = batch_rank - 1; axis >= 0; --axis) {
      const int64_t size = dimensions[kOut][axis];
      const int64_t position = axis ? number % size : number;
      if (axis) number /= size;
      for (int role = 0; role < kRoles; ++role) {
        if (!job.arrays[role] || dimensions[role][axis] == 1) continue;
        job.arrays[role].data += position * steps[role];
        steps[role] *= size;
      }
    }
    return job;
  }
};

}  // namespace jsegment
