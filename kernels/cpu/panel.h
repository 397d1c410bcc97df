// Cuts wide rows into panels of columns, so that every buffer has a fixed size.
#pragma once

#include <algorithm>

#include "cpu/rows.h"

namespace jsegment {

// Panels hold whole heads where they can. A dot product always gets whole heads.
inline int64_t panel_width(const Job& job) {
  if (job.head_width <= kPanel) return kPanel / job.head_width * job.head_width;
  return job.slot == Slot::kWeights ? job.head_width : kPanel;
}

// At most `width` of a job's columns, from `column` on.
inline Job panel(Job job, int64_t column, int64_t width) {
  for (const Role role : {kTable, kSegments, kProbe, kCenter, kOffset, kOut}) {
    Array& array = job.arrays[role];
    if (array && (role != kOut || job.slot != Slot::kWeights))
      array.data += column * bytes_of(array.type);
  }
  job.column += column;
  job.width = std::min(width, job.width - column);
  return job;
}

// Cuts columns as evenly as it can into the fewest tiles of at most `most` units. Only the last
// unit may be short.
class Tiles {
 public:
  Tiles(int64_t width, int64_t unit, int64_t most)
      : width_(width),
        unit_(unit),
        units_((width + unit - 1) / unit),
        count_((units_ + most - 1) / most) {}

  int64_t count() const { return count_; }
  Range operator[](int64_t i) const { return {start(i), std::min(width_, start(i + 1))}; }

 private:
  int64_t start(int64_t i) const { return units_ * i / count_ * unit_; }

  const int64_t width_, unit_, units_, count_;
};

}  // namespace jsegment
