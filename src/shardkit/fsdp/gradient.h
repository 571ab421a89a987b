#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>

#include "shardkit/comm/transport.h"
#include "shardkit/fsdp/collector.h"
#include "shardkit/fsdp/shard.h"

namespace shardkit::fsdp {

/// Finds out what a program does to a leaf's `grad` while a part of the gradient is not in it yet.
class GradWatch {
 public:
  enum class Fate : uint8_t { kKept, kCleared, kEdited };

  /// `name` is the parameter's, for errors. The leaf has a `grad`.
  GradWatch(const Shard& shard, const std::string& name);
  GradWatch(const GradWatch&) = delete;
  GradWatch& operator=(const GradWatch&) = delete;
  ~GradWatch();

  /// A rank whose shard is empty cannot tell an edit from clearing, and says cleared.
  [[nodiscard]] Fate fate(const Shard& shard) const;

 private:
  at::Tensor grad_;
  at::Tensor local_;
  tensor::EditWatch watch_;
  std::string refusal_;  ///< What reading it throws, if it does.
};

/// Every part of one parameter's gradient that is not yet in the leaf's `grad`. It is collected
/// whole, reduced into a shard, and committed when backward ends, once it is known whether any rank
/// had one.
///
/// After a backward without sync the gradient is *pending*. The leaf then has a `grad` too, zeros
/// if need be, so that `zero_grad` can be noticed and takes the pending part with it.
class Gradient {
 public:
  /// `shard` and `name` outlive it.
  Gradient(const Shard& shard, const std::string& name) : shard_(shard), name_(name) {}
  Gradient(const Gradient&) = delete;
  Gradient& operator=(const Gradient&) = delete;
  ~Gradient();

  void collect(at::Tensor whole, at::ScalarType reduce_dtype);
  [[nodiscard]] bool was_collected() const { return collected_; }
  [[nodiscard]] bool is_pending() const { return gate_ != nullptr; }
  [[nodiscard]] bool needs_reduce(bool across_replicas) const {
    return unreduced_.defined() || (across_replicas && within_replica_);
  }

  /// Hands over what has been collected, and says where the sum is to go.
  comm::Reduction::Item take(tensor::Pool& pool, bool across_replicas);

  /// Ends a backward. `used` is whether any rank collected a gradient in it, and `synced` whether
  /// all that was collected has been reduced. Returns whether the leaf's gradient is now complete.
  bool commit(bool used, bool synced);
  /// Ends a backward that failed.
  void abandon();

  enum class Fate : uint8_t {
    kKept,
    kCleared,
    kEdited,  ///< In a way that cannot be applied to the pending part, such as clipping.
    kLost,    ///< A backward that failed took the pending part with it.
  };
  /// What has become of a pending gradient since the last backward.
  [[nodiscard]] Fate fate() const;
  /// Begins a backward. `cleared` is whether any rank's fate was so.
  void resume(bool cleared);

 private:
  void become_pending();
  void drop();

  const Shard& shard_;
  const std::string& name_;

  at::Tensor unreduced_;         ///< Whole, in memory order.
  bool owns_unreduced_ = false;  ///< Autograd may have given the same memory to others.
  /// The last reduction left out the other replicas, and the transport may have held its sum back.
  bool within_replica_ = false;
  std::shared_ptr<at::Tensor> held_back_ = std::make_shared<at::Tensor>();

  // In this backward.
  bool collected_ = false;
  bool taken_ = false;
  at::Tensor fresh_;  ///< The sum, unless it goes straight into the leaf's gradient.

  // While it is pending.
  NodePtr gate_;
  std::optional<GradWatch> watch_;  ///< Between backwards.
  Fate known_fate_ = Fate::kKept;   ///< What the watch can no longer tell.
};

}  // namespace shardkit::fsdp
