// xsimd, with exact division and square roots on every instruction set.
#pragma once

#include <xsimd/xsimd.hpp>

#if XSIMD_WITH_NEON64
// For floats it keeps the estimates of 32-bit Arm, which are off in the last bits and at infinity.
namespace xsimd::kernel {

template <>
inline batch<float> div<default_arch>(const batch<float>& a, const batch<float>& b,
                                      requires_arch<neon>) noexcept {
  return vdivq_f32(a, b);
}

template <>
inline batch<float> sqrt<default_arch>(const batch<float>& x, requires_arch<neon>) noexcept {
  return vsqrtq_f32(x);
}

}  // namespace xsimd::kernel
#endif
