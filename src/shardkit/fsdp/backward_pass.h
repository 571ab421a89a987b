#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardkit/fsdp/call.h"
#include "shardkit/fsdp/pass_executor.h"

namespace shardkit::fsdp {

/// What lives for one backward.
///
/// It learns of each call from a hook on that call's outputs. Autograd runs nodes in the reverse
/// order of their making, so when the hook fires, all calls that began after this one ended are
/// done. Were that ever wrong, a released weight would throw and a late gradient would be reduced
/// at the end, so no gradient is lost.
class BackwardPass {
 public:
  /// `root` may be null. Every rank must call it.
  BackwardPass(GroupRegistry& registry, const std::shared_ptr<Unit>& root, ScheduleKey::Kind kind);

  [[nodiscard]] const std::weak_ptr<Unit>& root() const { return root_; }
  [[nodiscard]] PassExecutor& executor() const { return *executor_; }

  /// Returns whether autograd's graph task is new to it. Reentrant checkpointing runs one for each
  /// region.
  bool add_task(int task);
  void end_task(int task);

  void collect(ParamGroup& group, Gradient& part, at::Tensor gradient);
  /// Gathers the call's groups, after releasing and reducing those of the calls that are done.
  void begin_call(const std::shared_ptr<Call>& call, const std::shared_ptr<Unit>& unit);
  /// The same for the running node of a compiled graph, which gathers by itself.
  void begin_compiled_node();
  /// For a group whose forward has just been recomputed. Its backward may come next, so it stays
  /// gathered until `release_recomputed`.
  void keep_recomputed(std::shared_ptr<ParamGroup> group) {
    recomputed_.push_back(std::move(group));
  }
  void release_recomputed();

  /// Completes all reductions. If it throws, `abandon` must follow.
  [[nodiscard]] PassFlags close();
  /// After `close`, with no pass open: fills in `grad` and runs the hooks that follow.
  void commit(const PassFlags& flags);
  /// Puts the modules back in order. The result must still run the remaining collectives.
  [[nodiscard]] std::unique_ptr<PassExecutor> abandon();

 private:
  void end_calls(const std::function<bool(const RunningCall&)>& is_done);

  GroupRegistry& registry_;
  std::weak_ptr<Unit> root_;
  std::vector<int> tasks_;
  std::vector<RunningCall> running_;
  Groups recomputed_;
  CutEdges cut_edges_;
  Groups closed_;  ///< Those that `close` has flags for.
  std::unique_ptr<PassExecutor> executor_;
};

}  // namespace shardkit::fsdp
