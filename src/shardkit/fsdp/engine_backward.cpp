#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "shardkit/fsdp/engine.h"

namespace shardkit::fsdp {
namespace {

/// Runs a function when its last copy dies.
std::shared_ptr<void> on_destruction(std::function<void()> action) {
  return {nullptr, [action = std::move(action)](void*) { action(); }};
}

void at_end_of_graph_task(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

}  // namespace

void Engine::join_backward(const std::shared_ptr<Unit>& root) {
  const int task = torch::autograd::get_current_graph_task_id();
  if (phase_ == Phase::kBackward && std::ranges::find(tasks_, task) != tasks_.end()) return;
  if (phase_ == Phase::kForward) {
    fail("backward through a sharded unit cannot run inside the forward of another on its mesh");
  }
  const std::weak_ptr<Engine> weak = weak_from_this();
  if (phase_ == Phase::kBackward) {
    // Reentrant checkpointing runs a backward of its own for each region.
    tasks_.push_back(task);
    at_end_of_graph_task([weak, task] {
      const auto engine = weak.lock();
      if (!engine) return;
      const std::scoped_lock lock(engine->mutex_);
      engine->finish_calls([&](const Running& running) { return running.task == task; });
      std::erase(engine->tasks_, task);
    });
    return;
  }

  open_backward(root);
  tasks_ = {task};
  const auto if_still_open = [weak, pass = pass_number_](void (Engine::*action)()) {
    const auto engine = weak.lock();
    if (!engine) return;
    const std::scoped_lock lock(engine->mutex_);
    if (engine->phase_ == Phase::kBackward && engine->pass_number_ == pass) (*engine.*action)();
  };
  // When backward throws, autograd tells nobody, but it drops the callback without having run it.
  const auto watch = on_destruction([=] { if_still_open(&Engine::abandon_backward); });
  at_end_of_graph_task([if_still_open, watch] { if_still_open(&Engine::close_backward); });
}

void Engine::open_backward(const std::shared_ptr<Unit>& root) {
  close_failed_pass();
  std::string edited;
  for (const auto& group : living_groups()) {
    if (group->review_pending()) edited = group->name();
  }
  if (!edited.empty()) {
    fail("backward: gradients of unit ", quote(edited), " were edited in place while a part of ",
         "them was not yet synced, and that part has been dropped. Clip after a backward with "
         "sync, ",
         "and clear gradients by setting them to none");
  }
  const bool sync = !root || root->group().settings.sync;
  open({.operation = "backward",
        .purpose = comm::GatherFor::kBackward,
        .prefetch = root ? root->prefetch_in_tree() : 1,
        .script =
            root ? root->script(sync ? Unit::Course::kBackward : Unit::Course::kBackwardWithoutSync)
                 : std::make_shared<schedule::Script>()});
  phase_ = Phase::kBackward;
  root_ = root;
}

void Engine::before_backward_of(const std::shared_ptr<Call>& call) {
  const std::scoped_lock lock(mutex_);
  const std::shared_ptr<Unit> unit = call->unit.lock();
  if (!unit) return;
  if (at::GradMode::is_enabled()) {
    fail("backward: create_graph is not supported through unit ", quote(unit->name()),
         ", since the new graph would outlive the gathered weights");
  }
  join_backward(call->root.lock());
  if (std::ranges::any_of(in_backward_, [&](const Running& r) { return r.call == call; })) return;

  // Pinned first, so that what this call shares with those that are done is not released.
  in_backward_.push_back({call, unit, {}, torch::autograd::get_current_graph_task_id()});
  pin(in_backward_.back(), /*with_gradients=*/true);
  const std::vector<std::shared_ptr<Group>> groups = in_backward_.back().groups;
  release_lingering();
  finish_calls([&](const Running& other) { return other.call->begin > call->end; });
  if (!unit->gather_in_backward) return;
  for (const auto& group : groups) traffic_->gather(*group);
}

void Engine::finish_calls(const std::function<bool(const Running&)>& is_done) {
  for (size_t i = in_backward_.size(); i-- > 0;) {
    if (!is_done(in_backward_[i])) continue;
    const Running done = std::move(in_backward_[i]);
    in_backward_.erase(in_backward_.begin() + static_cast<ptrdiff_t>(i));
    for (size_t g = 0; g < done.groups.size(); ++g) {
      Group& group = *done.groups[g];
      if (group.is_held()) group.hold(false);
      group.unpin();
      const bool needed_again = group.kept_by_budget && !done.call->uses[g].second;
      if (group.settings.reshard_after_backward && !needed_again) group.release();
    }
    for (size_t g = 0; g < done.groups.size(); ++g) {
      if (done.call->uses[g].second) traffic_->reduce(*done.groups[g]);
    }
  }
}

void Engine::release_lingering() {
  for (const auto& group : std::exchange(lingering_, {})) group->release();
}

void Engine::close_backward() {
  const at::NoGradGuard no_grad;
  const std::vector<std::shared_ptr<Group>> groups = living_groups();
  std::vector<bool> marks(next_mark_);
  try {
    release_lingering();
    finish_calls([](const Running&) { return true; });
    for (size_t i = groups.size(); i-- > 0;) traffic_->reduce(*groups[i]);
    for (const auto& group : groups) group->mark_collected(marks);
    marks = traffic_->close(marks);
    if (marks[0]) fail("backward: it failed on another rank, so its gradients are incomplete");
  } catch (...) {
    abandon_backward();
    throw;
  }
  traffic_.reset();
  phase_ = Phase::kIdle;

  // Past the close no rank reads a weight, so a hook may step an optimizer.
  std::vector<at::Tensor> complete;
  try {
    for (size_t i = groups.size(); i-- > 0;) {
      Group& group = *groups[i];
      // Another model's group may be waiting, gathered, for a backward of its own.
      if (group.commit(marks, complete) && group.settings.reshard_after_backward) group.release();
    }
  } catch (...) {
    for (const auto& group : groups) group->abandon_gradients();
    throw;
  }
  for (const at::Tensor& leaf : complete) run_post_accumulate_hooks(leaf);
}

void Engine::abandon_backward() {
  phase_ = Phase::kFailed;
  traffic_->abandon();
  for (const Running& running : std::exchange(in_backward_, {})) {
    for (const auto& group : running.groups) {
      group->unpin();
      group->release();
    }
  }
  release_lingering();
  for (const auto& group : living_groups()) group->abandon_gradients();
}

void Engine::close_failed_pass() {
  if (phase_ != Phase::kFailed) return;
  // If it runs out of memory, the pass stays for the next call to close.
  if (!traffic_->is_over()) traffic_->close({true});
  traffic_.reset();
  phase_ = Phase::kIdle;
}

}  // namespace shardkit::fsdp
