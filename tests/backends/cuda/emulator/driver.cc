// Stands in for the CUDA driver and for NVRTC. The "machine code" of this NVRTC is the Config that
// it finds in the source. Real machine code loads too, but its launches do nothing.
#include "driver.h"

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <tuple>
#include <vector>

#include "cuda/arguments.h"
#include "warp.h"

using jsegment::cuda::Config;

struct _nvrtcProgram {
  Config config;
};

struct CUmod_st {
  CUctx_st* context;
  bool real;
  Config config;
};

struct CUfunc_st {
  CUmod_st* module;
  std::string name;
  emulator::Kernel kernel;
};

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201, kNotFound = 500 };

CUstream_st streams[] = {{{90}}, {{80}}, {{90}}};
int chosen = 0;
thread_local std::vector<CUctx_st*> contexts;

std::mutex mutex;  // Guards what follows, and the fibers.
std::deque<CUmod_st> modules;
std::deque<CUfunc_st> functions;
std::string events;
unsigned launches = 0;

auto& kernels() {
  static std::map<std::tuple<std::string, int, int>, emulator::Kernel> all;
  return all;
}

bool is_current(const CUctx_st* context) { return !contexts.empty() && contexts.back() == context; }

}  // namespace

bool emulator::add_kernel(const char* name, int total_type, int probe_type, Kernel kernel) {
  return kernels().insert({{name, total_type, probe_type}, kernel}).second;
}

CUstream_st* chosen_stream() { return streams + chosen; }

extern "C" {

void emulator_choose(int gpu) { chosen = gpu; }

// What has been compiled, loaded and launched since the last call, as words.
const char* emulator_events() {
  static std::string taken;
  const std::lock_guard lock(mutex);
  taken = std::move(events);
  events.clear();
  return taken.c_str();
}

int nvrtcCreateProgram(_nvrtcProgram** program, const char* source, const char*, int,
                       const char* const*, const char* const*) {
  std::vector<int32_t> fields;
  for (const char* at = source; *at != '\n'; ++at) {
    if (*at == '(') fields.push_back(atoi(at + 1));
  }
  if (fields.size() * sizeof(int32_t) != sizeof(Config)) return kInvalidValue;
  *program = new _nvrtcProgram;
  memcpy(&(*program)->config, fields.data(), sizeof(Config));
  return kSuccess;
}

int nvrtcCompileProgram(_nvrtcProgram*, int, const char* const*) {
  const std::lock_guard lock(mutex);
  events += "compile ";
  return kSuccess;
}

int nvrtcGetProgramLogSize(_nvrtcProgram*, size_t* size) { return *size = 0; }
int nvrtcGetProgramLog(_nvrtcProgram*, char*) { return kSuccess; }
int nvrtcGetCUBINSize(_nvrtcProgram*, size_t* size) { return *size = sizeof(Config), kSuccess; }
int nvrtcDestroyProgram(_nvrtcProgram** program) { return delete *program, kSuccess; }

int nvrtcGetCUBIN(_nvrtcProgram* program, char* cubin) {
  memcpy(cubin, &program->config, sizeof(Config));
  return kSuccess;
}

int cuGetErrorName(int, const char** name) { return *name = nullptr, kInvalidValue; }
int cuCtxPushCurrent_v2(CUctx_st* context) { return contexts.push_back(context), kSuccess; }
int cuCtxPopCurrent_v2(CUctx_st**) { return contexts.pop_back(), kSuccess; }

int cuStreamGetCtx(CUstream_st* stream, CUctx_st** context) {
  *context = &stream->context;
  return kSuccess;
}

int cuCtxGetId(CUctx_st* context, unsigned long long* id) {
  *id = reinterpret_cast<uintptr_t>(context);
  return kSuccess;
}

int cuCtxGetDevice(int* device) {
  for (*device = 0; *device < int(std::size(streams)); ++*device) {
    if (is_current(&streams[*device].context)) return kSuccess;
  }
  return kInvalidContext;
}

// So few multiprocessors make warps take several tasks even in small tests.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const int capability = streams[device].context.capability;
  switch (attribute) {
    case 16: return *value = device + 1, kSuccess;
    case 75: return *value = capability / 10, kSuccess;
    case 76: return *value = capability % 10, kSuccess;
    default: return kInvalidValue;
  }
}

int cuModuleLoadData(CUmod_st** module, const void* image) {
  if (contexts.empty()) return kInvalidContext;
  const std::lock_guard lock(mutex);
  *module = &modules.emplace_back(CUmod_st{contexts.back(), !memcmp(image, "\177ELF", 4), {}});
  if ((*module)->real) {
    events += "load_elf ";
  } else {
    events += "load ";
    memcpy(&(*module)->config, image, sizeof(Config));
  }
  return kSuccess;
}

int cuModuleGetFunction(CUfunc_st** function, CUmod_st* module, const char* name) {
  const Config& config = module->config;
  const auto found = kernels().find({name, int(config.total_type()), int(config.probe_type())});
  if (found == kernels().end()) return kNotFound;
  const std::lock_guard lock(mutex);
  *function = &functions.emplace_back(CUfunc_st{module, name, found->second});
  return kSuccess;
}

int cuMemsetD8Async(unsigned long long to, unsigned char value, size_t size, CUstream_st* stream) {
  if (!is_current(&stream->context)) return kInvalidContext;
  memset(reinterpret_cast<void*>(to), value, size);
  return kSuccess;
}

int cuLaunchKernel(CUfunc_st* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned, unsigned, unsigned, CUstream_st* stream, void** parameters, void**) {
  const CUmod_st& module = *function->module;
  if (!is_current(&stream->context) || !is_current(module.context)) return kInvalidContext;
  if (x == 0 || x > INT32_MAX || y == 0 || y > 65535 || z != 1) return kInvalidValue;
  const std::lock_guard lock(mutex);
  events += function->name + " ";
  if (module.real) return kSuccess;
  const std::string fault = emulator::launch(function->kernel, &module.config, parameters[0],
                                             {x, y}, threads, ++launches);
  if (fault.empty()) return kSuccess;
  fprintf(stderr, "%s: %s\n", function->name.c_str(), fault.c_str());
  return kInvalidValue;
}

}  // extern "C"
