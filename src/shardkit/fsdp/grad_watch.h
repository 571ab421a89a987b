#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "shardkit/fsdp/sharded_param.h"

namespace shardkit::fsdp {

enum class GradStatus : uint8_t {
  kUnchanged,
  kCleared,
  kEdited,  ///< In a way that cannot be applied to the pending part, such as clipping.
  kLost,    ///< A backward that failed took the pending part with it.
};

/// Finds out what a program does to `grad` while a part of the gradient is not in it yet.
class GradWatch {
 public:
  /// `shard` has a `grad`, and outlives it.
  explicit GradWatch(const ShardedParam& shard);
  GradWatch(const GradWatch&) = delete;
  GradWatch& operator=(const GradWatch&) = delete;
  ~GradWatch();

  /// A rank whose shard is empty cannot tell an edit from clearing, and says cleared.
  [[nodiscard]] GradStatus status() const;

 private:
  const ShardedParam& shard_;
  at::Tensor grad_;
  at::Tensor local_;
  tensor::EditWatch watch_;
  std::string refusal_;  ///< What reading it throws, if it does.
};

}  // namespace shardkit::fsdp
