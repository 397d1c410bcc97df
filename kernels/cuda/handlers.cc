// The library's entry points.
//
// The handlers do not declare that they can be captured in a CUDA graph, since no capture of them
// has been tried.
#include <atomic>

#include "cuda/configure.h"
#include "cuda/enqueue.h"
#include "decode.h"

namespace jsegment::cuda {
namespace {

// Never freed, since XLA's threads may still be running when the process exits.
std::atomic<Runtime*> runtime;

// An operand or a result, without its data.
struct ArrayType {
  int64_t dtype, rank;
  int64_t* dimensions;
};

// The last of `types` is the result's.
int64_t scratch_bytes(ffi::Span<const int64_t> spec, ffi::Span<const ArrayType> types) {
  std::vector<XLA_FFI_Buffer> buffers(types.size());
  std::vector<XLA_FFI_ArgType> kinds(types.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<void*> addresses;
  for (size_t i = 0; i < types.size(); ++i) {
    buffers[i].dtype = static_cast<XLA_FFI_DataType>(types[i].dtype);
    buffers[i].rank = types[i].rank;
    buffers[i].dims = types[i].dimensions;
    addresses.push_back(&buffers[i]);
  }
  XLA_FFI_Args operands{};
  operands.size = types.size() - 1;
  operands.types = kinds.data();
  operands.args = addresses.data();
  const Call call =
      decode(ffi::RemainingArgs(&operands, 0), ffi::AnyBuffer(&buffers.back()), spec, 0);
  // The GPU chooses only the width of the atomics, which takes no memory.
  return scratch_bytes(configure(call, /*capability=*/80), call);
}

// With no scratch memory, this only compiles and loads the kernels.
ffi::Error run(CUstream_st* stream, ffi::RemainingArgs operands, const ffi::AnyBuffer& out,
               const ffi::AnyBuffer* scratch, ffi::Span<const int64_t> spec, double tolerance) {
  try {
    const Call call = decode(operands, out, spec, tolerance);
    const Device device(*runtime, stream);
    const Config config = configure(call, device.capability());
    if (scratch) {
      enqueue(device, config, call, static_cast<char*>(scratch->untyped_data()),
              scratch->size_bytes());
    } else {
      device.load(config);
    }
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

// XLA calls this before it starts any part of a program, so no module loads during a collective.
ffi::Error initialize(CUstream_st* stream, ffi::RemainingArgs operands,
                      ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer>,
                      ffi::Span<const int64_t> spec, double tolerance) {
  return run(stream, operands, *out, nullptr, spec, tolerance);
}

ffi::Error execute(CUstream_st* stream, ffi::RemainingArgs operands,
                   ffi::Result<ffi::AnyBuffer> out, ffi::Result<ffi::AnyBuffer> scratch,
                   ffi::Span<const int64_t> spec, double tolerance) {
  return run(stream, operands, *out, &*scratch, spec, tolerance);
}

template <ffi::ExecutionStage kStage>
auto binding() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<CUstream_st*>>()
      .RemainingArgs()
      .template Ret<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Attr<ffi::Span<const int64_t>>("spec")
      .template Attr<double>("tolerance");
}

XLA_FFI_DEFINE_HANDLER(kInitialize, initialize, binding<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER(kExecute, execute, binding<ffi::ExecutionStage::kExecute>());

// Null, or what went wrong.
template <class Body>
const char* attempt(const Body& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace
}  // namespace jsegment::cuda

JSEGMENT_EXPORT int64_t jsegment_layout_version() { return jsegment::kLayoutVersion; }

// Must succeed before a handler is registered.
JSEGMENT_EXPORT const char* jsegment_open(const char* driver, const char* nvrtc) {
  using namespace jsegment::cuda;
  return attempt([&] { runtime = new Runtime(Libraries(driver, nvrtc)); });
}

// The size of the call's second result. It needs no driver.
JSEGMENT_EXPORT const char* jsegment_scratch_bytes(const int64_t* spec, int fields,
                                                   const void* types, int arrays, int64_t* bytes) {
  using namespace jsegment::cuda;
  return attempt([&] {
    *bytes = scratch_bytes({spec, size_t(fields)},
                           {static_cast<const ArrayType*>(types), size_t(arrays)});
  });
}

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_initialize(XLA_FFI_CallFrame* frame) {
  return jsegment::cuda::kInitialize(frame);
}

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_execute(XLA_FFI_CallFrame* frame) {
  return jsegment::cuda::kExecute(frame);
}
