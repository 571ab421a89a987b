#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "shardkit/comm/transport.h"
#include "shardkit/fsdp/module_binding.h"
#include "shardkit/tensor/dim_order.h"
#include "shardkit/tensor/edit_watch.h"

namespace shardkit::fsdp {

/// One parameter's local shard. The memory is the user's: the engine never moves it, and finds it
/// anew when the user gives the sharded parameter other memory.
class ShardedParam {
 public:
  explicit ShardedParam(const tensor::Split& split) : spec{split}, split_(split) {}

  [[nodiscard]] const at::Tensor& tensor() const { return binding->sharded(index); }
  [[nodiscard]] const at::Tensor& local() const { return binding->local(index); }
  /// Of the parameter as modules see it.
  [[nodiscard]] const tensor::Split& split() const { return split_; }

  /// Whether the local shard is still what `take_memory` found.
  [[nodiscard]] bool has_same_memory() const;
  /// Takes the local shard's present memory, and page-locks it if asked.
  void take_memory(bool pin);
  /// Takes the parameter's present memory format. `take_memory` must follow.
  void update_order() { order_ = tensor::DimOrder(binding->pattern(index)); }
  [[nodiscard]] const tensor::DimOrder& order() const { return order_; }
  /// The local shard in memory order. Writes to it do not count as the user's.
  [[nodiscard]] const at::Tensor& values() const { return values_; }

  /// Makes the parameter's `grad`, with its strides, from values in memory order.
  [[nodiscard]] at::Tensor make_grad(const at::Tensor& gradient, bool reused) const;

  // Changes by the program, since the last `watch`.

  void watch();
  /// For an optimizer, since fused kernels move no version counter.
  void note_step() { stepped_ = true; }
  /// It has taken a write to the unsharded parameter, and the other ranks have not seen that.
  void note_unpublished() { unpublished_ = true; }
  [[nodiscard]] bool is_unpublished() const { return unpublished_; }
  [[nodiscard]] bool was_edited() const { return stepped_ || watch_.saw_edit(); }
  [[nodiscard]] bool may_be_edited() const {
    return was_edited() || unpublished_ || watch_.saw_alias() || watch_.saw_write_access();
  }
  [[nodiscard]] tensor::EditWatch& edit_watch() { return watch_; }
  /// Whether there are ways to its memory that the watch cannot see, such as a NumPy array.
  [[nodiscard]] bool may_be_edited_unseen(at::Device compute) const;

  // The ShardStore keeps these up to date.
  ModuleBinding* binding = nullptr;
  size_t index = 0;
  std::string name;                 ///< Within the unit.
  std::string full_name;            ///< With the unit's name, for errors.
  comm::ParamSpec spec;             ///< In memory order.
  bool set_after_sharding = false;  ///< And before the first forward.

 private:
  tensor::Split split_;
  tensor::DimOrder order_;
  at::Tensor alias_;  ///< Of the local shard.
  at::Tensor values_;
  tensor::EditWatch watch_;
  bool stepped_ = false;
  bool unpublished_ = false;
};

}  // namespace shardkit::fsdp
