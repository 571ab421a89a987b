#pragma once

#include <ATen/core/Tensor.h>

#include "shardkit/comm/transport.h"
#include "shardkit/fsdp/face.h"

namespace shardkit::fsdp {

/// One parameter's gradient on its way from autograd to the leaf: collected whole, reduced into a
/// shard, and committed when backward ends, once it is known whether any rank had one.
///
/// After a backward without sync the gradient is *pending*. The leaf then has a `grad` too, zeros
/// if need be, so that `zero_grad` can be noticed and takes the pending part with it.
class Gradient {
 public:
  void collect(at::Tensor whole, at::ScalarType reduce_dtype);
  [[nodiscard]] bool was_collected() const { return collected_; }
  [[nodiscard]] bool has_unreduced() const { return unreduced_.defined(); }
  [[nodiscard]] bool is_pending() const { return pending_.defined(); }

  /// Hands over what has been collected, and says where the sum is to go.
  comm::Reduction::Item take(const Face& face, const at::Tensor& shard, tensor::Pool& pool);

  /// Ends a backward. `used` is whether any rank collected a gradient in it, and `synced` whether
  /// all that was collected has been reduced. Returns whether the leaf's gradient is now complete.
  bool commit(const Face& face, bool used, bool synced);
  /// Ends a backward that failed.
  void abandon();

  enum class Fate : uint8_t { kKept, kCleared, kEdited };
  /// Drops a pending gradient if the user has changed the leaf's.
  Fate review(const Face& face);

 private:
  at::Tensor unreduced_;
  bool owns_unreduced_ = false;  ///< Autograd may have given the same memory to others.
  bool collected_ = false;
  at::Tensor fresh_;    ///< The sum, unless it goes straight into the leaf's gradient.
  at::Tensor pending_;  ///< The leaf's gradient, as we left it.
  int64_t pending_version_ = 0;
  bool failed_since_ = false;
};

/// Runs the hooks that follow a complete gradient. An optimizer may step in one.
void run_post_accumulate_hooks(const at::Tensor& leaf);

}  // namespace shardkit::fsdp
