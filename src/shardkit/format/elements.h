#pragma once

// The numbers that a tensor's bytes stand for, without torch.

#include <cstddef>
#include <cstdint>

#include "shardkit/base/dtype.h"

namespace shardkit::format {

/// 2 for a complex dtype and for packed float4, and otherwise 1.
int64_t numbers_per_element(DType dtype);

/// Writes `numbers_per_element * count` numbers. `Real` is double, which holds all but 64-bit
/// integers exactly, or long double, which holds those too.
template <typename Real>
void widen_elements(DType dtype, const std::byte* elements, int64_t count, Real* numbers);

/// float16, bfloat16, float32 and float64.
bool is_cast_target(DType dtype);

/// Converts real floating-point elements, rounding as `Tensor.to` does. Returns how many finite
/// ones became infinite.
int64_t cast_elements(DType from, const std::byte* source, DType to, std::byte* target,
                      int64_t count);

}  // namespace shardkit::format
