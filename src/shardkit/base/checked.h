#pragma once

#include <cstdint>

#include "shardkit/base/fail.h"

namespace shardkit {

// Arithmetic on sizes that come from a file or a caller. Overflow throws.

inline int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("the size ", a, " + ", b, " exceeds 63 bits");
  return sum;
}

inline int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail("the size ", a, " * ", b, " exceeds 63 bits");
  return product;
}

/// `a / b` rounded up, for `a >= 0` and `b > 0`. It cannot overflow.
constexpr int64_t ceil_div(int64_t a, int64_t b) {
  return (a / b) + (a % b == 0 ? 0 : 1);
}

}  // namespace shardkit
