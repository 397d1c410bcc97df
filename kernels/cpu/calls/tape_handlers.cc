// The entry points for tapes. This file is built for the baseline instruction set.
#include "cpu/calls/xla_pool.h"
#include "cpu/tapes/tape.h"

namespace jsegment {
namespace {

// What XLA keeps from the loading of a program for each of its calls.
struct Loaded : CheckedTape {
  using CheckedTape::CheckedTape;
  static inline ffi::TypeId id{};
};

// The arrays come as bytes, since XLA prints and parses an attribute.
template <class T>
std::vector<T> array_of(std::string_view bytes) {
  require(bytes.size() % sizeof(T) == 0, "an array of the wrong size");
  std::vector<T> array(bytes.size() / sizeof(T));
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(array.data()));
  return array;
}

ffi::ErrorOr<std::unique_ptr<Loaded>> load_tape(int64_t version, bool wide, int64_t rows,
                                                int64_t task_rows, int64_t slots,
                                                std::string_view ports, std::string_view headers,
                                                std::string_view operands,
                                                std::string_view factors) {
  try {
    require(version == kLayoutVersion, "a tape of another version");
    return std::make_unique<Loaded>(Tape{wide, rows, task_rows, slots, array_of<Port>(ports),
                                         array_of<Header>(headers), array_of<uint32_t>(operands),
                                         array_of<double>(factors)});
  } catch (const std::exception& error) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(error.what()));
  }
}

// The ports that are read have the operands, in their order, and the others have the results.
ffi::Error handle_tape(ffi::ThreadPool threads, const Loaded* loaded, ffi::RemainingArgs operands,
                       ffi::RemainingRets results) {
  return guarded(threads, [&](Pool& pool) {
    std::vector<char*> buffers;
    size_t read = 0, written = 0;
    for (const Port& port : loaded->tape().ports) {
      const bool reads = port.access < Access::kWritten;
      require(reads ? read < operands.size() : written < results.size(), "too few arrays");
      const ffi::AnyBuffer buffer = reads ? operands.get<ffi::AnyBuffer>(read++).value()
                                          : *results.get<ffi::AnyBuffer>(written++).value();
      const ffi::DataType type = buffer.element_type();
      require((type == ffi::PRED ? Type::kU8 : decode_type(type)) == port.stored(),
              "an array of the wrong dtype");
      const int64_t size = port.rows * port.width;
      require(int64_t(buffer.element_count()) == size * port.parts, "an array of the wrong size");
      buffers.push_back(static_cast<char*>(buffer.untyped_data()) +
                        port.part * size * bytes_of(port.stored()));
    }
    run_tape(*loaded, buffers, pool);
  });
}

XLA_FFI_DEFINE_HANDLER(kChecker, load_tape,
                       ffi::Ffi::BindInstantiate()
                           .Attr<int64_t>("version")
                           .Attr<bool>("wide")
                           .Attr<int64_t>("rows")
                           .Attr<int64_t>("task_rows")
                           .Attr<int64_t>("slots")
                           .Attr<std::string_view>("ports")
                           .Attr<std::string_view>("headers")
                           .Attr<std::string_view>("operands")
                           .Attr<std::string_view>("factors"));

XLA_FFI_DEFINE_HANDLER(kHandler, handle_tape,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Ctx<ffi::State<Loaded>>()
                           .RemainingArgs()
                           .RemainingRets());

constexpr ffi::TypeInfo kTypeInfo = ffi::MakeTypeInfo<Loaded>();

}  // namespace
}  // namespace jsegment

JSEGMENT_EXPORT const char* jsegment_opcodes() { return jsegment::opcode_names().c_str(); }

JSEGMENT_EXPORT XLA_FFI_TypeId* jsegment_tape_type_id() { return &jsegment::Loaded::id; }

JSEGMENT_EXPORT const XLA_FFI_TypeInfo* jsegment_tape_type_info() { return &jsegment::kTypeInfo; }

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_tape_checker(XLA_FFI_CallFrame* frame) {
  return jsegment::kChecker(frame);
}

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_tape_handler(XLA_FFI_CallFrame* frame) {
  return jsegment::kHandler(frame);
}
