// A CPU custom call that does for the real CUDA handlers what XLA does on a GPU: it runs both
// stages, and gives them a stream.
//
// Every buffer is moved to an allocation of its own, so that ASan sees its ends. Results and
// scratch memory start out as garbage.
#include <cstdlib>
#include <cstring>
#include <vector>

#include "driver.h"
#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler *initialize, *execute;

size_t bytes_in(const XLA_FFI_Buffer& buffer) {
  size_t bytes = 1;
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  switch (buffer.dtype) {
    case XLA_FFI_DataType_S8:
    case XLA_FFI_DataType_U8: return bytes;
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16: return 2 * bytes;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64: return 8 * bytes;
    default: return 4 * bytes;
  }
}

void* garbage(size_t bytes) {
  void* memory;
  if (posix_memalign(&memory, 16, bytes)) abort();
  return memset(memory, 0x5a, bytes);
}

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = chosen_stream();
  return nullptr;
}

}  // namespace

extern "C" void emulator_attach(XLA_FFI_Handler* first, XLA_FFI_Handler* second) {
  initialize = first, execute = second;
}

extern "C" XLA_FFI_Error* emulator_handler(XLA_FFI_CallFrame* given) {
  if (given->extension_start && given->extension_start->type == XLA_FFI_Extension_Metadata) {
    return execute(given);
  }
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = get_stream;

  const int64_t operands = given->args.size;
  std::vector<XLA_FFI_Buffer> buffers(operands + given->rets.size);
  std::vector<void*> addresses;
  for (int64_t i = 0; i < int64_t(buffers.size()); ++i) {
    const auto* source = static_cast<XLA_FFI_Buffer*>(
        i < operands ? given->args.args[i] : given->rets.rets[i - operands]);
    buffers[i] = *source;
    buffers[i].data = garbage(bytes_in(*source));
    if (i < operands) memcpy(buffers[i].data, source->data, bytes_in(*source));
    addresses.push_back(&buffers[i]);
  }
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  frame.args.args = addresses.data();
  frame.rets.rets = addresses.data() + operands;

  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  XLA_FFI_Error* error = initialize(&frame);
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  if (!error) error = execute(&frame);
  const auto* result = static_cast<XLA_FFI_Buffer*>(given->rets.rets[0]);
  memcpy(result->data, buffers[operands].data, bytes_in(*result));
  for (const XLA_FFI_Buffer& buffer : buffers) free(buffer.data);
  return error;
}
