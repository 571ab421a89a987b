#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>

#include "shardkit/fsdp/face.h"
#include "shardkit/tensor/dim_order.h"
#include "shardkit/tensor/edit_watch.h"
#include "shardkit/tensor/split.h"

namespace shardkit::fsdp {

/// This rank's part of one parameter. The memory is the user's: the engine never moves it, and
/// finds it anew when the user gives the leaf other memory.
class Shard {
 public:
  Shard(std::shared_ptr<Face> face, tensor::Split split)
      : face_(std::move(face)), split_(std::move(split)) {}

  [[nodiscard]] Face& face() const { return *face_; }
  [[nodiscard]] at::Tensor leaf() const { return face_->leaf(); }
  /// Of the parameter as modules see it.
  [[nodiscard]] const tensor::Split& split() const { return split_; }

  /// Whether `local`, which is inside the leaf, is what `hold` took.
  [[nodiscard]] bool holds(const at::Tensor& local) const;
  /// Takes the leaf's present memory, and page-locks it if asked.
  void hold(bool pin);
  /// Takes the leaf's present memory format. `hold` must follow.
  void follow_format() { order_ = tensor::DimOrder(face_->pattern()); }
  [[nodiscard]] const tensor::DimOrder& order() const { return order_; }
  /// In memory order. Writes to it do not count as the user's.
  [[nodiscard]] const at::Tensor& values() const { return values_; }

  /// Around a gradient of the shard in memory order: one like the leaf, with its strides.
  [[nodiscard]] at::Tensor like_leaf(const at::Tensor& gradient) const;

  // Changes by the program, since the last `watch`.

  void watch(const at::Tensor& leaf, const at::Tensor& local);
  /// For an optimizer, since fused kernels count no edits.
  void note_step() { stepped_ = true; }
  /// The engine has taken a write to the whole into it, and the other ranks have not seen that.
  void note_unpublished() { unpublished_ = true; }
  [[nodiscard]] bool is_unpublished() const { return unpublished_; }
  [[nodiscard]] bool was_edited() const { return stepped_ || watch_.saw_edit(); }
  [[nodiscard]] bool may_be_edited() const {
    return was_edited() || unpublished_ || watch_.saw_alias() || watch_.saw_write_access();
  }
  [[nodiscard]] tensor::EditWatch& edit_watch() { return watch_; }
  /// Whether there are ways to its memory that the watch cannot see, such as a NumPy array.
  [[nodiscard]] bool may_be_edited_unseen() const;

 private:
  std::shared_ptr<Face> face_;
  tensor::Split split_;
  tensor::DimOrder order_;
  at::Tensor held_;  ///< As modules see it.
  at::Tensor values_;
  tensor::EditWatch watch_;
  bool stepped_ = false;
  bool unpublished_ = false;
};

}  // namespace shardkit::fsdp
