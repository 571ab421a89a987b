#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>

#include "shardkit/fsdp/autograd_nodes.h"
#include "shardkit/fsdp/sharded_param.h"
#include "shardkit/fsdp/write.h"

namespace shardkit::fsdp {

/// The full-size tensor that modules compute with, and its memory.
///
/// The gathered memory is lent copy-on-write. So a write by any route, `.data` and custom kernels
/// included, is noticed, stays private to this rank, and can be compared with what was gathered.
class UnshardedParam {
 public:
  /// `shard` outlives it.
  explicit UnshardedParam(ShardedParam& shard) : shard_(shard) {}
  UnshardedParam(const UnshardedParam&) = delete;
  UnshardedParam& operator=(const UnshardedParam&) = delete;
  ~UnshardedParam();

  /// Makes the tensor, released, unless it fits the shard's spec already. A `subclass` is
  /// made anew and has memory of its own, so it is never filled here.
  void make(at::Device device, bool subclass);
  /// Names the parameter anew in what a touch of the released tensor throws.
  void rename();

  [[nodiscard]] ShardedParam& shard() const { return shard_; }
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  /// A plain, contiguous tensor over the same storage, in memory order.
  [[nodiscard]] const at::Tensor& values() const { return values_; }
  [[nodiscard]] bool is_filled() const { return state_ != State::kReleased; }

  // Both do nothing while it holds a write that has not reached the shard.
  void fill(at::DataPtr memory);
  void release();

  /// Freezing either form of the parameter freezes both.
  void sync_requires_grad();
  /// Bumps its version counter if the shard's has moved, so that autograd refuses a stale graph.
  void sync_version();
  /// Takes in the values of `weight.data = other`, which gives the tensor other memory. Returns
  /// false if they have another shape, and are lost.
  bool take_assigned_data();

  /// A transport must not change the gathered memory between a write and this call.
  bool is_written();
  /// What the program has changed since `fill`.
  [[nodiscard]] std::optional<Write> find_write();
  /// Returns to the gathered values, with `write` if there is one.
  void reset_to_gathered(const std::optional<Write>& write);
  /// Whether the gathered rows of rank `part` are still what its shard holds.
  [[nodiscard]] bool matches_shard(int part) const;

  std::shared_ptr<const GradientSink> sink;
  NodePtr collector;  ///< While it is gathered, the autograd node that feeds `sink`.

 private:
  enum class State : uint8_t { kReleased, kFilled, kWritten };

  [[nodiscard]] at::Tensor gathered() const;
  [[nodiscard]] bool must_keep();
  /// Gives the tensor another storage, with the gathered values, and leaves the old one's memory to
  /// whoever else holds it.
  void leave_storage();
  void lend(const at::DataPtr& memory);

  ShardedParam& shard_;
  State state_ = State::kReleased;
  // As both forms were when they last agreed.
  bool required_grad_ = false;
  int64_t version_ = 0;
  at::Tensor tensor_;
  at::Tensor local_;  ///< The plain tensor inside it, or the same.
  at::Tensor values_;
  at::DataPtr gathered_;
  tensor::DimOrder order_;
  std::string message_;
};

}  // namespace shardkit::fsdp
