#include "shardkit/tensor/dim_order.h"

#include <algorithm>
#include <numeric>

#include "shardkit/tensor/memory.h"

namespace shardkit::tensor {

DimOrder::DimOrder(const at::Tensor& tensor) {
  // First by name, since strides alone leave the place of a dimension of size 1 open.
  const at::MemoryFormat format = tensor.suggest_memory_format();
  if (format == at::MemoryFormat::ChannelsLast) {
    dims_ = {0, 2, 3, 1};
  } else if (format == at::MemoryFormat::ChannelsLast3d) {
    dims_ = {0, 2, 3, 4, 1};
  } else if (!tensor.is_contiguous() && tensor.is_non_overlapping_and_dense()) {
    dims_.resize(tensor.dim());
    std::iota(dims_.begin(), dims_.end(), 0);
    std::ranges::stable_sort(dims_, std::greater(), [&](int64_t d) { return tensor.stride(d); });
  }
}

at::Tensor DimOrder::to_memory(const at::Tensor& tensor) const {
  if (is_row_major()) return tensor;
  at::DimVector sizes;
  at::DimVector strides;
  for (const int64_t d : dims_) {
    sizes.push_back(tensor.size(d));
    strides.push_back(tensor.stride(d));
  }
  return reinterpret(tensor, tensor.scalar_type(), sizes, strides, 0);
}

at::Tensor DimOrder::from_memory(const at::Tensor& tensor) const {
  if (is_row_major()) return tensor;
  at::DimVector sizes(dims_.size());
  at::DimVector strides(dims_.size());
  for (size_t i = 0; i < dims_.size(); ++i) {
    sizes[dims_[i]] = tensor.sizes()[i];
    strides[dims_[i]] = tensor.strides()[i];
  }
  return reinterpret(tensor, tensor.scalar_type(), sizes, strides, 0);
}

Split DimOrder::to_memory(const Split& split) const {
  if (is_row_major()) return split;
  layout::Shape shape;
  for (const int64_t d : dims_) shape.push_back(split.shape()[d]);
  return {shape, std::ranges::find(dims_, split.dim()) - dims_.begin(), split.parts()};
}

}  // namespace shardkit::tensor
