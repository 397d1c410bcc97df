// Cuts wide rows into panels of columns, so that every buffer has a fixed size.
#pragma once

#include <algorithm>

#include "cpu/edges/rows.h"

namespace jsegment {

// Panels hold whole heads where they can. A dot product always gets whole heads.
inline int64_t panel_width(const Job& job) {
  if (job.head_width <= kPanel) return kPanel / job.head_width * job.head_width;
  return job.slot == Slot::kWeights ? job.head_width : kPanel;
}

// At most `width` of a job's columns, from `column` on.
inline Job panel(Job job, int64_t column, int64_t width) {
  for (const Role role : {kTable, kSegments, kProbe, kCenter, kOffset, kMask, kOut}) {
    Array& array = job.arrays[role];
    if (array && (role != kOut || job.slot != Slot::kWeights))
      array.data += column * bytes_of(array.type);
  }
  job.column += column;
  job.width = std::min(width, job.width - column);
  return job;
}

inline int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

// Columns, cut as evenly as they can be into `count` tiles of whole units. The last unit may be
// short.
struct Tiles {
  int64_t width, unit, count;

  static Tiles of_at_most(int64_t units, int64_t unit, int64_t width) {
    return {width, unit, parts_of(parts_of(width, unit), units)};
  }

  Range operator[](int64_t i) const {
    const int64_t units = parts_of(width, unit);
    return {units * i / count * unit, std::min(width, units * (i + 1) / count * unit)};
  }
};

}  // namespace jsegment
