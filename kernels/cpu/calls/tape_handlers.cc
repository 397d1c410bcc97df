// The entry points for tapes. This file is built for the baseline instruction set.
#include "cpu/calls/xla_pool.h"
#include "cpu/ops/tape.h"

namespace jsegment {
namespace {

// What XLA keeps from the loading of a program for each of its calls.
struct Loaded {
  static inline ffi::TypeId id{};
  Tape tape;
  ffi::DataType type;
  int64_t edges;
};

ffi::ErrorOr<std::unique_ptr<Loaded>> load_tape(ffi::Span<const int32_t> words,
                                                ffi::Span<const double> factors,
                                                ffi::Span<const int64_t> ports, int64_t slots,
                                                int64_t edges, bool wide) {
  try {
    require(edges > 0, "a size out of range");
    Tape tape{{}, {words.begin(), words.end()}, {factors.begin(), factors.end()}, slots};
    for (size_t i = 0; i + 1 < ports.size(); i += 2) {
      tape.ports.push_back({static_cast<Access>(ports[i]), ports[i + 1]});
    }
    return std::make_unique<Loaded>(
        Loaded{checked(std::move(tape)), wide ? ffi::F64 : ffi::F32, edges});
  } catch (const std::exception& error) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(error.what()));
  }
}

// Hands out a call's buffers in their order, and checks each one.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  ffi::AnyBuffer operand(ffi::DataType type, int64_t width) {
    require(operands_taken_ < operands_.size(), "the wrong number of operands");
    return of(operands_.get<ffi::AnyBuffer>(operands_taken_++).value(), type, width);
  }
  ffi::AnyBuffer result(ffi::DataType type, int64_t width) {
    require(results_taken_ < results_.size(), "the wrong number of results");
    return of(*results_.get<ffi::AnyBuffer>(results_taken_++).value(), type, width);
  }

 private:
  static ffi::AnyBuffer of(ffi::AnyBuffer matrix, ffi::DataType type, int64_t width) {
    const auto sizes = matrix.dimensions();
    require(matrix.element_type() == type, "an array of the wrong dtype");
    require(sizes.size() == 2 && sizes[0] > 0 && sizes[1] == width, "an array of the wrong size");
    return matrix;
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t operands_taken_ = 0, results_taken_ = 0;
};

// The operands of a port are its ids, if it has any, and what it reads or adds to. Its results are
// what it writes, which for a sum is in place, and the room for a sum's runs.
Matrix matrix_of(const Port& port, ffi::DataType type, int64_t edges, Buffers& buffers) {
  const auto by_edge = [&](const ffi::AnyBuffer& rows) {
    require(rows.dimensions()[0] == edges, "an array of the wrong size");
    return rows.untyped_data();
  };
  const Access access = port.access;
  const bool sums = access == Access::kSummed;
  const bool has_ids = sums || access == Access::kClamped || access == Access::kOrZero;
  const void* ids = has_ids ? by_edge(buffers.operand(ffi::S32, 1)) : nullptr;
  const ffi::AnyBuffer rows = access < Access::kWritten
                                  ? buffers.operand(type, port.width)
                                  : buffers.result(sums ? ffi::F64 : type, port.width);
  void* data = has_ids || access == Access::kShared ? rows.untyped_data() : by_edge(rows);
  require(!sums || buffers.operand(ffi::F64, port.width).untyped_data() == data,
          "totals that are not in place");
  void* runs = sums ? by_edge(buffers.result(type, port.width)) : nullptr;
  return {rows.dimensions()[0], static_cast<char*>(data), static_cast<const int32_t*>(ids),
          static_cast<char*>(runs)};
}

ffi::Error handle_tape(ffi::ThreadPool threads, const Loaded* loaded, ffi::RemainingArgs operands,
                       ffi::RemainingRets results) {
  return guarded(threads, [&](Pool& pool) {
    Buffers buffers(operands, results);
    std::vector<Matrix> matrices;
    for (const Port& port : loaded->tape.ports) {
      matrices.push_back(matrix_of(port, loaded->type, loaded->edges, buffers));
    }
    run_tape(loaded->tape, decode_type(loaded->type), loaded->edges, matrices, pool);
  });
}

XLA_FFI_DEFINE_HANDLER(kChecker, load_tape,
                       ffi::Ffi::BindInstantiate()
                           .Attr<ffi::Span<const int32_t>>("words")
                           .Attr<ffi::Span<const double>>("factors")
                           .Attr<ffi::Span<const int64_t>>("ports")
                           .Attr<int64_t>("slots")
                           .Attr<int64_t>("edges")
                           .Attr<bool>("wide"));

XLA_FFI_DEFINE_HANDLER(kHandler, handle_tape,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Ctx<ffi::State<Loaded>>()
                           .RemainingArgs()
                           .RemainingRets());

constexpr ffi::TypeInfo kTypeInfo = ffi::MakeTypeInfo<Loaded>();

}  // namespace
}  // namespace jsegment

JSEGMENT_EXPORT XLA_FFI_TypeId* jsegment_tape_type_id() { return &jsegment::Loaded::id; }

JSEGMENT_EXPORT const XLA_FFI_TypeInfo* jsegment_tape_type_info() { return &jsegment::kTypeInfo; }

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_tape_checker(XLA_FFI_CallFrame* frame) {
  return jsegment::kChecker(frame);
}

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_tape_handler(XLA_FFI_CallFrame* frame) {
  return jsegment::kHandler(frame);
}
