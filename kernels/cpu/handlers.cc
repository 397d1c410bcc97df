// The library's entry points. This file is built for the baseline instruction set.
#include "cpu/kernels.h"
#include "decode.h"

namespace jsegment {
namespace {

std::atomic<int64_t> most_threads{0};

class XlaPool final : public Pool {
 public:
  explicit XlaPool(ffi::ThreadPool pool) : pool_(pool) {}
  int64_t threads() const override {
    const int64_t count = std::max<int64_t>(1, pool_.num_threads());
    if (count > most_threads) most_threads = count;
    return count;
  }

 private:
  void schedule(std::function<void()> task) override { pool_.Schedule(std::move(task)); }
  ffi::ThreadPool pool_;
};

ffi::Error handle(ffi::ThreadPool threads, ffi::RemainingArgs operands,
                  ffi::Result<ffi::AnyBuffer> out, ffi::Span<const int64_t> spec,
                  double tolerance) {
  try {
    XlaPool pool(threads);
    run(decode(operands, *out, spec, tolerance), pool);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jsegment ran out of memory for partial results"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

XLA_FFI_DEFINE_HANDLER(kHandler, handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<ffi::Span<const int64_t>>("spec")
                           .Attr<double>("tolerance"));

}  // namespace
}  // namespace jsegment

JSEGMENT_EXPORT int64_t jsegment_layout_version() { return jsegment::kLayoutVersion; }

// The largest pool that a kernel has been offered. XLA has no other way to tell the tests.
JSEGMENT_EXPORT int64_t jsegment_most_threads() { return jsegment::most_threads; }

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_handler(XLA_FFI_CallFrame* frame) {
  return jsegment::kHandler(frame);
}

// The widest instruction set that both this processor and the build have.
JSEGMENT_EXPORT const char* jsegment_best_isa() {
#if defined(__x86_64__) && defined(JSEGMENT_X86_VARIANTS)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    return "avx512";
  }
  // Every processor with both of these also has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "baseline";
}
