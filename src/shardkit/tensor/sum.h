#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardkit::tensor {

/// target = scale * (sources[0] + sources[1] + ...), or += with `accumulate`, in host memory.
struct Sum {
  std::span<const std::byte* const> sources;
  at::ScalarType source_dtype = at::kFloat;
  std::byte* target = nullptr;  ///< It may be one of the sources.
  at::ScalarType target_dtype = at::kFloat;
  int64_t count = 0;
  double scale = 1;
  bool accumulate = false;
};

/// Passes over memory once. It adds in the order given and in at least float32, and rounds the sum
/// to the sources' dtype, so the result does not depend on how a tensor is cut into calls.
void sum(const Sum& job);

}  // namespace shardkit::tensor
