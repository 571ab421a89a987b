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
  /// Whether packed rows begin with the whole tensor, as it lies in memory.
  [[nodiscard]] bool rows_are_whole() const { return outer_ == 1; }

  /// A view of one shard of `whole`.
  [[nodiscard]] at::Tensor shard_of(const at::Tensor& whole, int part) const;

  // Both convert the dtype. `rows` may have any stride between rows.
  void pack(const at::Tensor& whole, const at::Tensor& rows) const;
  void unpack(const at::Tensor& rows, const at::Tensor& whole) const;

 private:
  template <typename Visit>
  bool for_each_plain_row(const at::Tensor& whole, const at::Tensor& rows, Visit visit) const;
  template <typename Visit>
  void for_each_block(const at::Tensor& whole, const at::Tensor& rows, Visit visit) const;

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
