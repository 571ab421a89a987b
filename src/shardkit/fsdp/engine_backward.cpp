#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "shardkit/fsdp/engine.h"
#include "shardkit/fsdp/own_work.h"

namespace shardkit::fsdp {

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
    at_end_of_backward([weak, task] {
      const auto engine = weak.lock();
      if (!engine) return;
      const std::scoped_lock lock(engine->mutex_);
      engine->finish_calls([&](const Running& running) { return running.task == task; });
      std::erase(engine->tasks_, task);
    });
    return;
  }

  open_backward(root, Unit::Course::kBackward);
  tasks_ = {task};
  const auto if_still_open = [weak, pass = pass_number_](void (Engine::*action)()) {
    const auto engine = weak.lock();
    if (!engine) return;
    const std::scoped_lock lock(engine->mutex_);
    if (engine->phase_ == Phase::kBackward && engine->pass_number_ == pass) (*engine.*action)();
  };
  const auto watch = on_destruction([=] { if_still_open(&Engine::abandon_backward); });
  at_end_of_backward([if_still_open, watch] { if_still_open(&Engine::close_backward); });
}

void Engine::open_backward(const std::shared_ptr<Unit>& root, Unit::Course::Kind kind) {
  close_failed_pass();
  const OwnWork own_work;
  const Groups groups = living_groups();
  Traffic::Report report{.marks = Marks(next_mark_)};
  report.noting_problems(*site_.channel, [&] {
    for (const auto& group : groups) group->review_pending(report.marks);
  });
  Unit::Course course{kind};
  for (const auto& group : root ? root->groups_in_tree() : Groups()) {
    course.kept += group->settings.reshard_after_backward ? 0 : 1;
    course.without_sync += group->settings.sync ? 0 : 1;
    course.within_replica += group->reduces_across_replicas() ? 0 : 1;
  }
  open({.operation = "backward",
        .purpose = comm::GatherFor::kBackward,
        .prefetch = root ? root->prefetch_in_tree() : 1,
        .script = root ? root->script(course) : std::make_shared<schedule::Script>(),
        .report = std::move(report),
        .prepare = [&](const Marks& cleared) {
          for (const auto& group : groups) group->resume_pending(cleared);
        }});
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
  const Groups groups = in_backward_.back().groups;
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
      const Call::Use& use = done.call->uses[g];
      group.end_hold();
      group.unpin();
      const bool needed_again = use.shown_before || (group.kept_by_budget && !use.first);
      if (!needed_again) rest_after_backward(group);
    }
    for (size_t g = 0; g < done.groups.size(); ++g) {
      if (done.call->uses[g].first) traffic_->reduce(*done.groups[g]);
    }
  }
}

void Engine::rest_after_backward(Group& group) {
  if (group.settings.reshard_after_backward) {
    group.release();
  } else if (group.is_gathered()) {
    group.set_resting_view(View::kWholeAttributes);
  }
}

void Engine::release_lingering() {
  for (const auto& group : std::exchange(lingering_, {})) group->release();
}

void Engine::close_backward() {
  std::vector<std::function<void()>> hooks;
  const at::NoGradGuard no_grad;
  const Groups groups = living_groups();
  Marks marks(next_mark_);
  try {
    release_lingering();
    finish_calls([](const Running&) { return true; });
    for (size_t i = groups.size(); i-- > 0;) traffic_->reduce(*groups[i]);
    for (const auto& group : groups) group->mark_collected(marks);
    const bool has_gradients = std::ranges::find(marks, true) != marks.end() ||
                               std::ranges::any_of(groups, &Group::has_pending);
    if (const auto root = root_.lock(); root && has_gradients) {
      for (const auto& group : root->groups_in_tree()) group->mark_unused(marks);
    }
    mark_writes(groups, marks);
    marks = traffic_->close(marks);
    if (marks[kFailedMark]) {
      fail("backward: it failed on another rank, so its gradients are incomplete");
    }
  } catch (...) {
    abandon_backward();
    throw;
  }
  traffic_.reset();
  phase_ = Phase::kIdle;

  try {
    for (size_t i = groups.size(); i-- > 0;) {
      // Another model's group may be waiting, gathered, for a backward of its own.
      if (groups[i]->commit(marks, hooks)) rest_after_backward(*groups[i]);
    }
    merge_writes(groups, marks);
  } catch (...) {
    for (const auto& group : groups) group->abandon_gradients();
    throw;
  }
  for (const auto& hook : hooks) hook();  // One may step an optimizer.
}

void Engine::finish_backward(Unit& root) {
  const std::scoped_lock lock(mutex_);
  if (phase_ == Phase::kBackward && !autograd_is_running()) abandon_backward();
  if (!is_idle())
    fail("the backward of unit ", quote(root.name()), " cannot be finished in a pass");
  const Groups groups = root.groups_in_tree();
  // Every rank has the same gradients pending.
  if (std::ranges::any_of(groups, [](auto& g) { return g->settings.sync && g->has_pending(); })) {
    open_backward(root.shared_from_this(), Unit::Course::kFinishBackward);
    close_backward();
  }
  if (root.group().settings.reshard_after_backward) reshard(root);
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
  for (const auto& group : living_groups()) group->discard_writes();
}

}  // namespace shardkit::fsdp
