#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>

namespace shardkit::optim {

/// Python's `values.mul_(factor)`. On CPUs, the C++ overload for a scalar and `_foreach_mul_` first
/// round the factor to a 16-bit tensor's dtype, in which 0.998 is 0.996.
inline const at::Tensor& decay(const at::Tensor& values, double factor) {
  return values.mul_(at::scalar_tensor(factor, at::kDouble));
}

}  // namespace shardkit::optim
