// Compiles only if kernels/cuda/libraries.h agrees with NVIDIA's headers.
#include <cuda.h>
#include <nvrtc.h>

#include <type_traits>

#include "cuda/libraries.h"

template <class T>
using Plain = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>;

template <class Result, class... Parameters>
auto with_enums_as_int(Result (*)(Parameters...)) -> Plain<Result> (*)(Plain<Parameters>...);

#define CHECK(name, ...) \
  static_assert(std::is_same_v<decltype(with_enums_as_int(name)), int (*)(__VA_ARGS__)>, #name);
JSEGMENT_DRIVER_FUNCTIONS(CHECK)
JSEGMENT_NVRTC_FUNCTIONS(CHECK)

using namespace jsegment::cuda;
static_assert(int{kMultiprocessors} == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(int{kCapabilityMajor} == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(int{kCapabilityMinor} == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
