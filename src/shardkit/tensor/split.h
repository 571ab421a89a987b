#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "shardkit/layout/geometry.h"

namespace shardkit::tensor {

/// A tensor cut into shards along one dimension, as torch.chunk cuts it. A scalar cannot be cut, so
/// every shard is a copy of it.
///
/// Transports move shards as *rows*: a tensor of [parts, row_size()] in which row p begins with
/// shard p, contiguous. What follows a short shard in its row is padding.
class Split {
 public:
  Split(layout::Shape shape, int64_t dim, int parts);

  [[nodiscard]] const layout::Shape& shape() const { return shape_; }
  [[nodiscard]] int64_t dim() const { return dim_; }
  [[nodiscard]] int parts() const { return parts_; }
  [[nodiscard]] bool is_scalar() const { return shape_.empty(); }

  [[nodiscard]] layout::Box box(int part) const;
  [[nodiscard]] int64_t numel(int part) const;
  [[nodiscard]] int64_t row_size() const { return outer_ * chunk_ * inner_; }
  /// Whether packed rows begin with the full tensor, as it lies in memory.
  [[nodiscard]] bool rows_are_contiguous() const { return outer_ == 1; }

  /// A view of one shard of `full`.
  [[nodiscard]] at::Tensor shard_of(const at::Tensor& full, int part) const;

  // Both convert the dtype. `rows` may have any stride between rows.
  void pack(const at::Tensor& full, const at::Tensor& rows) const;
  void unpack(const at::Tensor& rows, const at::Tensor& full) const;

  /// Whether `copy_bytes` can pack and unpack it. For a small tensor, that is much the faster way.
  [[nodiscard]] bool can_copy_bytes(at::Device device, size_t element) const;
  /// Strides are in elements. On the side of the full tensor it is `row_size()`.
  void copy_bytes(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                  size_t element) const;

 private:
  template <typename Visit>
  void for_each_block(const at::Tensor& full, const at::Tensor& rows, Visit visit) const;

  layout::Shape shape_;
  int64_t dim_;
  int parts_;
  // The tensor seen as [outer, length, inner], and the length of a full shard.
  int64_t outer_ = 1;
  int64_t length_ = 1;
  int64_t inner_ = 1;
  int64_t chunk_ = 1;
};

}  // namespace shardkit::tensor
