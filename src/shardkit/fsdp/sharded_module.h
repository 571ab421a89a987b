#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shardkit/comm/mesh.h"
#include "shardkit/fsdp/options.h"
#include "shardkit/fsdp/summary.h"

namespace shardkit {

namespace fsdp {
class Unit;
struct Call;
}  // namespace fsdp

/// The part of a sharded module that does not depend on its type. It stands in the module tree in
/// place of the module that it wraps, with that one's parameters, buffers and children.
class ShardedModuleBase : public torch::nn::Module {
 public:
  /// This rank's shards, with a tied weight only once. After a parameter has been added to the
  /// module it shards that one, and every rank must then call it.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): it is not virtual there.
  [[nodiscard]] Shards parameters(bool recurse = true) const;

  /// Without sync, backward keeps unsharded gradients on each rank and sends nothing; the next
  /// backward with sync reduces their sum.
  void set_requires_gradient_sync(bool sync, bool recurse = true);
  void set_reshard_after_forward(bool reshard, bool recurse = true);
  /// Staying gathered between microbatches saves a gather for each.
  void set_reshard_after_backward(bool reshard, bool recurse = true);

  /// For the outermost unit: up to `spare_bytes` of weights stay gathered from forward to backward,
  /// those that save the most traffic. They are chosen anew after each forward, for the next.
  void set_memory_budget(int64_t spare_bytes);

  /// What this unit and those inside it have cost this rank. `reset` starts the counts again.
  std::vector<UnitSummary> summary(bool reset = false);

  /// Gathers this unit's own parameters, so that its module's members can be read. It lasts until
  /// `reshard` or the next call. Every rank must call it.
  void unshard();
  void reshard();

  /// For the handler of an exception that may have come on only some ranks. The others then throw
  /// too, and it returns once all have called it. Call it before any collective of your own.
  void reset_iter_state();

  [[nodiscard]] const Mesh& mesh() const;

  void zero_grad(bool set_to_none = true) override;
  void train(bool on = true) override;
  bool is_training() const noexcept override { return inner_->is_training(); }
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;
  void pretty_print(std::ostream& stream) const override { inner_->pretty_print(stream); }

  // For AnyModule, which fills in default arguments.
  bool _forward_has_default_args() override;
  unsigned int _forward_num_required_args() override;
  std::vector<torch::nn::AnyValue> _forward_populate_default_args(
      std::vector<torch::nn::AnyValue>&& arguments) override;

 protected:
  /// One call of the unit. If `finish` is not reached, the call is unwound.
  class Scope {
   public:
    explicit Scope(ShardedModuleBase& module);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

    void finish(std::vector<at::Tensor> outputs, bool may_hide_more);

   private:
    fsdp::Unit& unit_;
    std::shared_ptr<fsdp::Call> call_;
  };

  ShardedModuleBase(std::shared_ptr<Module> inner, const Mesh& mesh, const ShardOptions& options);

  [[nodiscard]] const std::shared_ptr<Module>& inner() const { return inner_; }
  [[nodiscard]] const MixedPrecision& precision() const { return options_.mixed_precision; }

  using Wrap = std::function<std::shared_ptr<ShardedModuleBase>(
      std::shared_ptr<Module> inner, const Mesh& mesh, const ShardOptions& options)>;
  /// Clones the wrapped module, has `wrap` shard the clone, and gives it this one's values.
  [[nodiscard]] std::shared_ptr<Module> clone_with(const Wrap& wrap) const;

 private:
  class Scan;

  /// What a module had registered when it was scanned.
  struct Snapshot {
    Snapshot(std::weak_ptr<Module> module, Module& of);
    [[nodiscard]] bool fits(Module& of) const;

    std::weak_ptr<Module> module;
    size_t parameters;
    std::vector<std::weak_ptr<Module>> children;
  };

  /// Shards what is not sharded yet. Every rank must call it.
  void take_parameters(const Mesh& mesh);
  /// Does so here and in the units inside, wherever a module has changed.
  void rescan();

  /// Cloneable modules call it on their children.
  void clone_(Module& other, const std::optional<torch::Device>& device) override;

  std::shared_ptr<Module> inner_;
  ShardOptions options_;
  std::shared_ptr<fsdp::Unit> unit_;
  std::vector<Snapshot> snapshots_;  ///< The wrapped module's first.
  std::vector<std::weak_ptr<ShardedModuleBase>> inner_units_;
};

}  // namespace shardkit
