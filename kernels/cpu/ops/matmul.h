// Rows times the matrix of their segment, and the two transposes of that. It is free of XLA's
// types, and jsegment/_backends/products.py explains the names.
#pragma once

#include "call.h"
#include "cpu/vectors/pool.h"

namespace jsegment {

enum class Part : int32_t { kRows, kMatrices, kResults };

struct Product {
  Part gives;
  Type type;
  const int32_t *order, *counts;
  char *rows, *matrices, *results;  // [size, depth], [segments, depth, width] and [size, width].
  int64_t size, segments, depth, width;
};

void multiply(const Product& product, Pool& pool);

}  // namespace jsegment
