#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "shardkit/tensor/split.h"

namespace shardkit::tensor {

/// The order in which a tensor's dimensions lie in memory, outermost first: 0, 2, 3, 1 for channels
/// last. Permuted into that order the tensor is contiguous, which is all that transports know.
class DimOrder {
 public:
  DimOrder() = default;
  explicit DimOrder(const at::Tensor& tensor);

  [[nodiscard]] bool is_row_major() const { return dims_.empty(); }
  [[nodiscard]] const std::vector<int64_t>& dims() const { return dims_; }

  // Both return an alias that autograd does not know of, or for row-major order the argument.
  [[nodiscard]] at::Tensor to_memory(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor from_memory(const at::Tensor& tensor) const;
  [[nodiscard]] Split to_memory(const Split& split) const;

  bool operator==(const DimOrder&) const = default;

 private:
  std::vector<int64_t> dims_;  ///< Empty for row-major order.
};

}  // namespace shardkit::tensor
