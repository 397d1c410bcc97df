// The processor's flags for overflow and underflow. They stay set until they are cleared, so they
// watch a whole kernel at no cost. Arithmetic on NaN or an infinity sets neither.
#pragma once

#include <cfenv>

namespace jsegment {

constexpr int kRangeErrors = FE_OVERFLOW | FE_UNDERFLOW;

// The flags of the calling thread.
inline int range_errors() { return std::fetestexcept(kRangeErrors); }

// To write the flags costs far more than to read them.
inline void clear_range_errors() {
  if (range_errors()) std::feclearexcept(kRangeErrors);
}

inline void raise_range_errors(int errors) {
  if (errors && errors & ~range_errors()) std::feraiseexcept(errors);
}

}  // namespace jsegment
