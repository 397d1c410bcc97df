// Turns the buffers and attributes of an XLA custom call into a Call, or refuses them.
#pragma once

#include <bitset>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "call.h"
#include "xla/ffi/api/ffi.h"

#define JSEGMENT_EXPORT extern "C" __attribute__((visibility("default")))

namespace jsegment {

namespace ffi = xla::ffi;

inline Type decode_type(ffi::DataType type) {
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::F64, ffi::BF16, ffi::F16, ffi::S32, ffi::S64,
                                      ffi::S8,  ffi::S16, ffi::U8,   ffi::U16, ffi::U32, ffi::U64};
  for (size_t i = 0; i < std::size(kTypes); ++i) {
    if (kTypes[i] == type) return static_cast<Type>(i);
  }
  throw std::invalid_argument("jsegment has no kernel for an operand's dtype");
}

inline void require(bool holds, const char* fault) {
  if (!holds)
    throw std::invalid_argument(std::string("jsegment's kernels got a call with ") + fault);
}

inline Spec decode_spec(ffi::Span<const int64_t> fields) {
  Spec spec;
  if (fields.size() * sizeof(int64_t) != sizeof spec || fields[0] != kLayoutVersion) {
    throw std::invalid_argument("jsegment's kernels are from another version: install it again");
  }
  std::memcpy(&spec, fields.begin(), sizeof spec);

  const auto up_to = [](int64_t value, auto last) {
    return value >= 0 && value <= static_cast<int64_t>(last);
  };
  require(up_to(spec.slot, Slot::kSegments) && up_to(spec.op, Op::kTop) &&
              up_to(spec.scale, Scale::kRms) && up_to(spec.factor, Factor::kExp) &&
              up_to(spec.reverse, 1) && up_to(spec.exclusive, 1) && up_to(spec.shrinks, 1),
          "an option out of range");
  require(spec.batch_rank >= 0 && spec.edges > 0 && spec.width > 0 && spec.table_rows >= 0 &&
              spec.num_segments >= 0 && up_to(spec.depth, INT32_MAX),
          "a size out of range");
  require(spec.heads > 0 && spec.width % spec.heads == 0, "heads that do not divide its width");

  const auto has = [&](Role role) { return spec.roles >> role & 1; };
  const bool centerless = spec.op >= static_cast<int64_t>(Op::kMoments);
  const bool probes = spec.op == static_cast<int64_t>(Op::kRank) ||
                      spec.op == static_cast<int64_t>(Op::kMoments) ||
                      (spec.factor && spec.factor != static_cast<int64_t>(Factor::kFirst));
  require(up_to(spec.roles, (1 << kOut) - 1) && has(kIds) && (!probes || has(kProbe)) &&
              (!(probes || spec.factor) || has(kCenter) || centerless),
          "an operand that is missing or unknown");
  return spec;
}

// A job with no arrays yet.
inline Job job_of(const Spec& spec, double tolerance) {
  Job job{};
  job.slot = static_cast<Slot>(spec.slot);
  job.op = static_cast<Op>(spec.op);
  job.scale = static_cast<Scale>(spec.scale);
  job.factor = static_cast<Factor>(spec.factor);
  job.reverse = spec.reverse;
  job.exclusive = spec.exclusive;
  job.tolerance = tolerance;
  job.shrinks = spec.shrinks;
  job.edges = spec.edges;
  job.table_rows = spec.table_rows;
  job.num_segments = spec.num_segments;
  job.depth = spec.depth;
  job.width = spec.width;
  job.head_width = spec.width / spec.heads;
  return job;
}

// The rows of one example of an array, and the elements in each.
inline std::pair<int64_t, int64_t> expected_shape(const Job& job, int role) {
  const int64_t heads = job.width / job.head_width;
  switch (role) {
    case kTable:
    case kProbe: return {job[kIndices] ? job.table_rows : job.edges, job.width};
    case kWeights:
    case kProbeWeights: return {job.edges, heads};
    case kSegments:
    case kCenter:
    case kOffset: return {job.num_segments, job.width};
    case kMask: return {job.edges, job.width};
    case kFill: return {1, 1};
    case kOut:
      if (job.op == Op::kMoments) return {3 * job.num_segments, 1};
      if (job.op == Op::kTop) return {job.depth * job.num_segments, job.width};
      return {job.reduces() ? job.groups() : job.edges,
              job.slot == Slot::kWeights ? heads : job.width};
    default: return {job.edges, 1};
  }
}

// The call's operands are those from `begin` up to `end`.
inline Call decode(const ffi::RemainingArgs& operands, size_t begin, size_t end,
                   const ffi::AnyBuffer& out, ffi::Span<const int64_t> fields, double tolerance) {
  const Spec spec = decode_spec(fields);
  require(end - begin == std::bitset<kOut>(spec.roles).count(), "the wrong number of operands");

  Call call{};
  Job& job = call.first = job_of(spec, tolerance);
  call.batch_rank = spec.batch_rank;

  const size_t rank = spec.batch_rank;
  require(out.dimensions().size() > rank, "an array of the wrong rank");
  const auto add = [&](int role, const ffi::AnyBuffer& buffer) {
    const auto shape = buffer.dimensions();
    require(role == kFill ? shape.size() == rank : shape.size() > rank,
            "an array of the wrong rank");
    Array& array = job.arrays[role];
    const bool counted = role == kTable && out.element_type() == ffi::S32 && job.op == Op::kSum;
    const bool bools = buffer.element_type() == ffi::PRED && (counted || role == kMask);
    array = {static_cast<char*>(buffer.untyped_data()), 1,
             bools ? Type::kU8 : decode_type(buffer.element_type()), true};
    require(role <= kIndicesOrder ? array.type >= Type::kS32
                                  : bools || (array.type <= Type::kS32 && role != kMask),
            "an array of the wrong dtype");
    for (size_t axis = rank + 1; axis < shape.size(); ++axis) array.stride *= shape[axis];
    const int64_t rows = role == kFill ? 1 : shape[rank];
    // Roles come in order, so the indices are known before any shape that depends on them.
    bool fits = rows > 0 && std::pair(rows, array.stride) == expected_shape(job, role);
    for (size_t axis = 0; axis < rank; ++axis) {
      fits = fits && shape[axis] > 0 && (shape[axis] == 1 || shape[axis] == out.dimensions()[axis]);
    }
    require(fits, "an array of the wrong size");
    call.dimensions[role] = shape.begin();
    call.example_bytes[role] = array.row_bytes() * rows;
  };
  for (int role = 0, next = begin; role < kOut; ++role) {
    if (spec.roles >> role & 1) add(role, operands.get<ffi::AnyBuffer>(next++).value());
  }
  add(kOut, out);
  // Only a count or a function of a deviation is a term by itself.
  const bool stands_alone =
      job[kOut].type == Type::kS32 || job.factor >= Factor::kDeviation || job.op == Op::kMoments;
  require(job[kTable] || job[kSegments] || (stands_alone && !job[kWeights]), "no rows to read");

  const bool by_column = job.reduces() ? job.scale == Scale::kNone && !job[kFill]
                                       : job.slot != Slot::kWeights || job.head_width == 1;
  require(!job[kMask] || (by_column && !job[kIndices] && job.op <= Op::kMin && job.op != Op::kProd),
          "a mask that does not suit it");
  require(job.op != Op::kMoments ||
              (job.width == 1 && job.slot == Slot::kSegments && job[kOut].type == Type::kF32),
          "moments of anything but float32 scalars");
  require((job.op != Op::kRank && job.op != Op::kTop) ||
              (job[kOut].type == Type::kS32 && job.slot == Slot::kSegments && !job[kIndices] &&
               (job[kProbe] || job.width == 1)),
          "a selection of anything but edges");

  call.examples = 1;
  for (int64_t axis = 0; axis < spec.batch_rank; ++axis) call.examples *= out.dimensions()[axis];
  return call;
}

inline Call decode(const ffi::RemainingArgs& operands, const ffi::AnyBuffer& out,
                   ffi::Span<const int64_t> fields, double tolerance) {
  return decode(operands, 0, operands.size(), out, fields, tolerance);
}

}  // namespace jsegment
