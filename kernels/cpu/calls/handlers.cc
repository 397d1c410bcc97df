// The library's entry points. This file is built for the baseline instruction set.
#include "cpu/calls/run.h"
#include "cpu/calls/xla_pool.h"
#include "cpu/ops/matmul.h"
#include "cpu/vectors/memory.h"

namespace jsegment {
namespace {

ffi::Error handle(ffi::ThreadPool threads, ffi::RemainingArgs operands,
                  ffi::Result<ffi::AnyBuffer> out, ffi::Span<const int64_t> spec, double tolerance,
                  Routes forced) {
  return guarded(threads,
                 [&](Pool& pool) { run(decode(operands, *out, spec, tolerance), pool, forced); });
}

// Each call has half of the operands.
ffi::Error handle_pair(ffi::ThreadPool threads, ffi::RemainingArgs operands,
                       ffi::Result<ffi::AnyBuffer> table, ffi::Result<ffi::AnyBuffer> weights,
                       ffi::Span<const int64_t> table_spec, ffi::Span<const int64_t> weights_spec,
                       Routes forced) {
  return guarded(threads, [&](Pool& pool) {
    const size_t all = operands.size(), half = all / 2;
    run_pair(decode(operands, 0, half, *table, table_spec, 0),
             decode(operands, half, all, *weights, weights_spec, 0), pool, forced);
  });
}

using List = ffi::BufferR1<ffi::S32>;

ffi::Error handle_product(ffi::ThreadPool threads, List order, List counts, ffi::AnyBuffer a,
                          ffi::AnyBuffer b, ffi::Result<ffi::AnyBuffer> out, int64_t gives) {
  return guarded(threads, [&](Pool& pool) {
    require(gives >= 0 && gives <= 2, "an option out of range");
    const ffi::AnyBuffer &rows = gives == 0 ? *out : a, &results = gives == 2 ? *out : b;
    const ffi::AnyBuffer& matrices = gives == 1 ? *out : gives == 0 ? a : b;
    const Type type = decode_type(a.element_type());
    require(type <= Type::kF64 && a.element_type() == b.element_type() &&
                a.element_type() == out->element_type(),
            "an array of the wrong dtype");
    const auto x = rows.dimensions(), w = matrices.dimensions(), y = results.dimensions();
    require(x.size() == 2 && w.size() == 3 && y.size() == 2, "an array of the wrong rank");
    require(x[0] == order.dimensions()[0] && y[0] == x[0] && w[0] == counts.dimensions()[0] &&
                w[1] == x[1] && w[2] == y[1] && matrices.element_count() > 0,
            "an array of the wrong size");
    const auto data = [](const ffi::AnyBuffer& x) { return static_cast<char*>(x.untyped_data()); };
    multiply({static_cast<Part>(gives), type, order.typed_data(), counts.typed_data(), data(rows),
              data(matrices), data(results), x[0], w[0], w[1], w[2]},
             pool);
  });
}

XLA_FFI_DEFINE_HANDLER(kProductHandler, handle_product,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<List>()
                           .Arg<List>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<int64_t>("gives"));

XLA_FFI_DEFINE_HANDLER(kPairHandler, handle_pair,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<ffi::Span<const int64_t>>("table")
                           .Attr<ffi::Span<const int64_t>>("weights")
                           .Attr<Routes>("forced"));

XLA_FFI_DEFINE_HANDLER(kHandler, handle,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<ffi::Span<const int64_t>>("spec")
                           .Attr<double>("tolerance")
                           .Attr<Routes>("forced"));

// A job with no data, from a Spec followed by the Type of each Role.
Job outline(const int64_t* fields) {
  constexpr size_t kFields = sizeof(Spec) / sizeof *fields;
  const Spec spec = decode_spec({fields, kFields});
  Job job = job_of(spec, 0);
  for (int role = 0; role < kRoles; ++role) {
    if (role != kOut && !(spec.roles >> role & 1)) continue;
    const Type type = static_cast<Type>(fields[kFields + role]);
    job.arrays[role] = {nullptr, expected_shape(job, role).second, type, true};
  }
  return job;
}

}  // namespace
}  // namespace jsegment

JSEGMENT_EXPORT int64_t jsegment_layout_version() { return jsegment::kLayoutVersion; }

// The largest pool that a kernel has been offered. XLA has no other way to tell the tests.
JSEGMENT_EXPORT int64_t jsegment_most_threads() { return jsegment::most_threads; }

JSEGMENT_EXPORT int jsegment_poisons_scratch() { return jsegment::poisons_scratch; }

JSEGMENT_EXPORT int64_t jsegment_routes_that_ran() { return jsegment::take_routes_that_ran(); }

// The plan of a call, or of a pair if there is a `second`. It is valid until the next is asked for.
JSEGMENT_EXPORT const char* jsegment_plan(const int64_t* first, const int64_t* second) {
  using namespace jsegment;
  thread_local std::string text;
  try {
    text = describe(second ? plan_pair(outline(first), outline(second), 0)
                           : first_plan(outline(first)));
  } catch (const std::exception& error) {
    text = error.what();
  }
  return text.c_str();
}

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_handler(XLA_FFI_CallFrame* frame) {
  return jsegment::kHandler(frame);
}

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_pair_handler(XLA_FFI_CallFrame* frame) {
  return jsegment::kPairHandler(frame);
}

JSEGMENT_EXPORT XLA_FFI_Error* jsegment_product_handler(XLA_FFI_CallFrame* frame) {
  return jsegment::kProductHandler(frame);
}

// The widest instruction set that both this processor and the build have.
JSEGMENT_EXPORT const char* jsegment_best_isa() {
#if defined(__x86_64__) && defined(JSEGMENT_X86_VARIANTS)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512cd")) {
    return "avx512";
  }
  // Every processor with both of these also has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "baseline";
}
