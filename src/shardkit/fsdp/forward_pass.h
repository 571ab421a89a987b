#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "shardkit/fsdp/call.h"
#include "shardkit/fsdp/pass_executor.h"

namespace shardkit::fsdp {

/// What lives for one outermost forward, or for one `unshard` between passes.
class ForwardPass {
 public:
  /// Follows what the user has changed, and agrees on it. Every rank must call it.
  ForwardPass(GroupRegistry& registry, Unit& root, comm::GatherFor purpose, Caller caller);

  [[nodiscard]] const std::weak_ptr<Unit>& root() const { return root_; }
  [[nodiscard]] PassExecutor& executor() const { return *executor_; }

  /// Before any call. It does the constructor's work for a unit that is not inside the root.
  void admit(Unit& unit, Caller caller);
  Call::Use use(const std::shared_ptr<ParamGroup>& group, const Call& call, bool with_gradients);
  /// Decides whether the call's groups stay unsharded. `needed` is whether they must keep their
  /// memory in any case.
  void end_call(const RunningCall& running, const Outputs& outputs, bool needed, bool outermost);

  /// Runs the remaining collectives until all ranks have finished. If it throws, `abandon` must
  /// follow.
  [[nodiscard]] PassFlags close();
  /// After `close`, with no pass open: takes writes into the shards, and spends the memory budget.
  void commit(const PassFlags& flags);
  /// Puts the modules back in order. The result must still run the remaining collectives.
  [[nodiscard]] std::unique_ptr<PassExecutor> abandon();

 private:
  /// A group that the modules show unsharded after its call, until the pass closes.
  struct LeftUnsharded {
    std::shared_ptr<ParamGroup> group;
    bool shown = false;   ///< After the pass too, as attributes.
    bool needed = false;  ///< It is not to be freed, shown or not.
  };

  /// A group's calls with gradients.
  struct Calls {
    int count = 0;
    uint64_t last = 0;
  };

  void prepare(const Groups& groups, const PassFlags& flags);
  void reshard_or_show(bool failed);
  void spend_memory_budget(Unit& root);

  GroupRegistry& registry_;
  std::weak_ptr<Unit> root_;
  bool with_gradients_;
  // By id.
  std::unordered_set<uint32_t> admitted_units_;
  std::unordered_set<uint32_t> inspected_groups_;
  std::unordered_set<uint32_t> unsharded_before_;  ///< As attributes, when the pass opened.
  std::unordered_map<uint32_t, Calls> calls_;
  std::map<uint32_t, LeftUnsharded> left_unsharded_;
  Groups closed_;  ///< Those that `close` has flags for.
  std::unique_ptr<PassExecutor> executor_;
};

}  // namespace shardkit::fsdp
