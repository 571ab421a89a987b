#include "shardkit/fsdp/backward_pass.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "shardkit/fsdp/internal_scope.h"
#include "shardkit/tensor/tripwire.h"

namespace shardkit::fsdp {
namespace {

void rest_after_backward(UnshardedParams& unsharded) {
  if (unsharded.reshard_after_backward) {
    unsharded.release();
  } else if (unsharded.is_gathered()) {
    unsharded.set_resting_view(View::kUnshardedAttributes);
  }
}

}  // namespace

BackwardPass::BackwardPass(GroupRegistry& registry, const std::shared_ptr<Unit>& root,
                           ScheduleKey::Kind kind)
    : registry_(registry), root_(root) {
  const InternalScope internal;
  const Groups groups = registry.living();
  PassHeader header{.purpose = comm::GatherFor::kBackward,
                    .prefetch = root ? root->prefetch_in_tree() : 1,
                    .flags = registry.blank_flags()};
  header.noting_problems(*registry.mesh().channel, [&] {
    for (const auto& group : groups) group->gradients.flag_cleared(header.flags);
  });
  ScheduleKey key{kind};
  for (const auto& group : root ? root->groups_in_tree() : Groups()) {
    key.kept += group->unsharded.reshard_after_backward ? 0 : 1;
    key.without_sync += group->gradients.settings.sync ? 0 : 1;
    key.within_replica += group->gradients.reduces_across_replicas() ? 0 : 1;
  }
  const auto begin = [&](const PassFlags& cleared) {
    for (const auto& group : groups) group->gradients.begin_backward(cleared);
  };
  executor_ = std::make_unique<PassExecutor>(registry, "backward", std::move(header),
                                             root ? root->schedule(key) : nullptr, begin);
}

bool BackwardPass::add_task(int task) {
  if (std::ranges::find(tasks_, task) != tasks_.end()) return false;
  tasks_.push_back(task);
  return true;
}

void BackwardPass::end_task(int task) {
  end_calls([&](const RunningCall& running) { return running.task == task; });
  std::erase(tasks_, task);
}

void BackwardPass::collect(ParamGroup& group, Gradient& part, at::Tensor gradient) {
  part.collect(std::move(gradient));
  cut_edges_.cut_running_node();
  // The first block's call ends only with the embedding's backward, which takes time and memory.
  if (group.shards.mesh().device.is_cpu() || !group.gradients.has_collected_all()) return;
  const RunningCall* inner = running_.size() > 1 ? &running_.back() : nullptr;
  if (inner != nullptr && &inner->unit->group() == &group && inner->call->uses[0].first &&
      inner->call->begin == running_.front().call->begin + 1) {
    executor_->reduce(group);
  }
}

void BackwardPass::begin_call(const std::shared_ptr<Call>& call,
                              const std::shared_ptr<Unit>& unit) {
  if (std::ranges::find(running_, call, &RunningCall::call) != running_.end()) return;
  // Pinned first, so that what this call shares with those that are done is not released.
  running_.push_back({call, unit, {}, torch::autograd::get_current_graph_task_id()});
  running_.back().pin(/*with_gradients=*/true);
  const Groups groups = running_.back().groups;
  release_recomputed();
  end_calls([&](const RunningCall& other) { return other.call->begin > call->end; });
  if (!unit->gather_in_backward) return;
  for (const auto& group : groups) executor_->gather(*group);
}

void BackwardPass::begin_compiled_node() {
  release_recomputed();
  const int task = torch::autograd::get_current_graph_task_id();
  if (const auto node = torch::autograd::get_current_node()) {
    end_calls([&](const RunningCall& other) {
      return other.task == task && other.call->first_node > node->sequence_nr();
    });
  }
}

void BackwardPass::end_calls(const std::function<bool(const RunningCall&)>& is_done) {
  for (size_t i = running_.size(); i-- > 0;) {
    if (!is_done(running_[i])) continue;
    const RunningCall done = std::move(running_[i]);
    running_.erase(running_.begin() + static_cast<ptrdiff_t>(i));
    done.unpin();
    for (size_t g = 0; g < done.groups.size(); ++g) {
      UnshardedParams& unsharded = done.groups[g]->unsharded;
      const Call::Use& use = done.call->uses[g];
      const bool needed_again = use.unsharded_before || (unsharded.kept_by_budget && !use.first);
      if (!needed_again) rest_after_backward(unsharded);
    }
    for (size_t g = 0; g < done.groups.size(); ++g) {
      if (done.call->uses[g].first) executor_->reduce(*done.groups[g]);
    }
  }
}

void BackwardPass::release_recomputed() {
  for (const auto& group : std::exchange(recomputed_, {})) group->unsharded.release();
}

PassFlags BackwardPass::close() {
  const at::NoGradGuard no_grad;
  cut_edges_.clear();
  closed_ = registry_.living();
  PassFlags flags = registry_.blank_flags();
  release_recomputed();
  end_calls([](const RunningCall&) { return true; });
  for (size_t i = closed_.size(); i-- > 0;) executor_->reduce(*closed_[i]);
  for (const auto& group : closed_) group->gradients.flag_used(flags);
  const bool has_gradients =
      std::ranges::find(flags, true) != flags.end() ||
      std::ranges::any_of(closed_, [](auto& group) { return group->gradients.has_pending(); });
  if (const auto root = root_.lock(); root && has_gradients) {
    for (const auto& group : root->groups_in_tree()) group->gradients.flag_zeros_for_unused(flags);
  }
  flag_writes(closed_, flags);
  flags = executor_->close(flags);
  if (flags[GroupRegistry::kFailedFlag]) {
    fail("backward: it failed on another rank, so its gradients are incomplete");
  }
  return flags;
}

void BackwardPass::commit(const PassFlags& flags) {
  const at::NoGradGuard no_grad;
  executor_.reset();
  Gradient::Hooks hooks;
  bool step_may_follow = false;
  try {
    for (size_t i = closed_.size(); i-- > 0;) {
      const bool reached = closed_[i]->gradients.commit(flags, hooks);
      closed_[i]->unsharded.update_view_after_backward();
      // Another model's group may be waiting, gathered, for a backward of its own.
      if (reached) rest_after_backward(closed_[i]->unsharded);
      step_may_follow |= reached && !closed_[i]->gradients.has_pending();
    }
    merge_writes(closed_, flags);
  } catch (...) {
    for (const auto& group : closed_) group->gradients.abandon();
    throw;
  }
  // A step that is replayed from a graph asks for no pointer, and so passes no tripwire.
  if (step_may_follow) tensor::Reading::wait_for_all();
  for (const auto& hook : hooks) hook();  // One may step an optimizer.
}

std::unique_ptr<PassExecutor> BackwardPass::abandon() {
  executor_->abandon();
  for (const RunningCall& running : std::exchange(running_, {})) {
    running.unpin();
    for (const auto& group : running.groups) group->unsharded.release();
  }
  release_recomputed();
  for (const auto& group : registry_.living()) group->gradients.abandon();
  return std::move(executor_);
}

}  // namespace shardkit::fsdp
