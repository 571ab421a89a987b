#include "shardkit/fsdp/engine.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

namespace shardkit::fsdp {

std::shared_ptr<Engine> Engine::of(comm::MeshState& mesh) {
  if (!mesh.engine) mesh.engine = std::make_shared<Engine>(mesh);
  return std::static_pointer_cast<Engine>(mesh.engine);
}

Engine::Engine(const comm::MeshState& mesh)
    : site_{mesh.position, mesh.device, mesh.channel, mesh.transport} {}

std::shared_ptr<Group> Engine::make_group(const std::string& name, std::vector<ParamInit> params,
                                          const GroupOptions& options) {
  const std::scoped_lock lock(mutex_);
  close_failed_pass();
  Group::Site site = site_;
  site.pool = pool_.lock();
  if (!site.pool) pool_ = site.pool = std::make_shared<tensor::Pool>();
  auto group = std::make_shared<Group>(next_group_++, options, std::move(site));
  group->set_name(name);
  set_params(group, std::move(params));
  random_state_when_sharded_ = random_state();
  if (group->size() > 0 && !group->is_on_meta()) group->adopt();
  group->distrust();
  return group;
}

void Engine::set_params(const std::shared_ptr<Group>& group, std::vector<ParamInit> params) {
  const std::scoped_lock lock(mutex_);
  close_failed_pass();
  const size_t marks = Group::kGroupMarks + params.size();
  group->set_params(std::move(params), std::exchange(next_mark_, next_mark_ + marks));
  groups_.erase(group->id());
  if (group->size() > 0) groups_.emplace(group->id(), group);
}

Engine::Groups Engine::living_groups() {
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
  Groups groups;
  for (const auto& [id, weak] : groups_) {
    if (auto group = weak.lock()) groups.push_back(std::move(group));
  }
  return groups;
}

void Engine::open(const Traffic::Opening& opening) {
  traffic_ =
      std::make_unique<Traffic>(opening, *site_.channel, *site_.transport, [this](uint32_t id) {
        const auto found = groups_.find(id);
        return found == groups_.end() ? nullptr : found->second.lock();
      });
  ++pass_number_;
}

std::shared_ptr<const Group::Collect> Engine::collector_for(const std::weak_ptr<Unit>& root) {
  return std::make_shared<const Group::Collect>(
      [weak_engine = weak_from_this(), root](Group& group, Group::Param& param,
                                             at::Tensor gradient) {
        const auto engine = weak_engine.lock();
        if (!engine) return;
        const std::scoped_lock lock(engine->mutex_);
        engine->join_backward(root.lock());
        group.collect(param, std::move(gradient));
      });
}

void Engine::pin(Running& running, bool with_gradients) {
  for (const Call::Use& use : running.call->uses) {
    std::shared_ptr<Group> group = use.group.lock();
    group->pin(with_gradients ? collector_for(running.call->root) : nullptr);
    running.groups.push_back(std::move(group));
  }
}

std::shared_ptr<Call> Engine::begin_call(Unit& unit, bool with_gradients, Caller caller) {
  if (forward_stack_.empty() && autograd_is_running()) {
    join_backward(unit.shared_from_this());  // Activation checkpointing is recomputing.
  } else if (forward_stack_.empty()) {
    open_forward(unit, with_gradients ? comm::GatherFor::kForward : comm::GatherFor::kInference,
                 caller);
  }
  auto call = std::make_shared<Call>(Call{.unit = unit.weak_from_this(),
                                          .root = root_,
                                          .begin = ++clock_,
                                          .first_node = at::sequence_number::peek()});
  forward_stack_.push_back({call, unit.shared_from_this()});
  return call;
}

std::shared_ptr<Call> Engine::enter(Unit& unit, Caller caller) {
  const std::scoped_lock lock(mutex_);
  const bool with_gradients = at::GradMode::is_enabled();
  std::shared_ptr<Call> call = begin_call(unit, with_gradients, caller);
  try {
    admit(unit, caller);
    for (const auto& group : unit.groups()) {
      const bool first =
          with_gradients && std::exchange(group->last_forward, pass_number_) != pass_number_;
      if (phase_ == Phase::kForward && with_gradients) {
        group->calls_in_forward = first ? 1 : group->calls_in_forward + 1;
        group->last_call = call->begin;
      }
      call->uses.push_back(
          {group, first || phase_ == Phase::kBackward, shown_before_.contains(group->id())});
    }
    pin(forward_stack_.back(), with_gradients);
    release_lingering();
    for (const auto& group : unit.groups()) traffic_->gather_current(*group);
  } catch (...) {
    unwind(call);
    throw;
  }
  return call;
}

Engine::Running& Engine::top_call(const Call& call) {
  if (forward_stack_.empty() || forward_stack_.back().call.get() != &call) {
    fail("units on one mesh were called from two threads at once");
  }
  return forward_stack_.back();
}

Engine::Running Engine::pop_call(const Call& call) {
  Running running = std::move(top_call(call));
  forward_stack_.pop_back();
  running.call->end = ++clock_;
  for (const auto& group : running.groups) {
    group->end_hold();
    group->unpin();
  }
  return running;
}

/// Returns whether backward cannot enter the call unnoticed.
bool Engine::watch_outputs(const std::shared_ptr<Call>& call, const Outputs& outputs) {
  const uint64_t end_node = at::sequence_number::peek();
  if (end_node == call->first_node) return true;
  // A torch.func transform wraps the outputs, and with them the nodes that backward will pass.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return false;
  }
  bool watched = false;
  const auto watch = [&](const at::Tensor& tensor) {
    const NodePtr& node = tensor.grad_fn();
    // An input that is passed through belongs to an earlier call.
    if (!node || node->sequence_nr() < call->first_node) return;
    before_node(node, [weak_engine = weak_from_this(), call] {
      if (const auto engine = weak_engine.lock()) engine->before_backward_of(call);
    });
    watched = true;
  };
  for (const at::Tensor& output : outputs.tensors) {
    if (!output.defined()) continue;
    if (const at::Tensor& tangent = output._fw_grad(/*level=*/0); tangent.defined()) watch(tangent);
    if (!output.requires_grad()) continue;
    watch(output);
    // Editing a view in place takes its node out of the graph, but not its base's.
    if (output.is_view()) watch(at::Tensor(output._base()));
  }
  return watched && !outputs.may_hide_more;
}

void Engine::leave(const std::shared_ptr<Call>& call, const Outputs& outputs) {
  const std::scoped_lock lock(mutex_);
  const bool backward_may_follow = at::GradMode::is_enabled();
  const auto is_returned = [&](const std::shared_ptr<Group>& group) {
    return std::ranges::any_of(outputs.tensors,
                               [&](const at::Tensor& t) { return t.defined() && group->backs(t); });
  };
  const Running& top = top_call(*call);
  const bool needed = (backward_may_follow && !watch_outputs(call, outputs)) ||
                      std::ranges::any_of(top.groups, is_returned);
  if (phase_ == Phase::kForward) decide_on_staying(top, outputs, needed);
  const Running running = pop_call(*call);
  const bool keep = needed || outputs.stay_gathered ||
                    (backward_may_follow && !running.unit->reshards_after_forward());
  for (const auto& group : running.groups) {
    if (keep || (backward_may_follow && group->kept_by_budget)) continue;
    phase_ == Phase::kBackward ? lingering_.push_back(group) : group->release();
  }
  if (phase_ != Phase::kForward || !forward_stack_.empty()) return;
  close_forward();
  running.unit->spend_memory_budget(pass_number_);
  for (const auto& group : running.unit->groups_in_tree()) group->update_faces();
}

void Engine::give_up(const std::shared_ptr<Call>& call) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto is_it = [&](const Running& running) { return running.call == call; };
  // Calls that a compiled graph entered inside this one may not have been given up yet.
  while (std::ranges::any_of(forward_stack_, is_it)) {
    for (const auto& group : pop_call(*forward_stack_.back().call).groups) group->release();
    if (phase_ != Phase::kForward || !forward_stack_.empty()) continue;
    traffic_->abandon();
    phase_ = Phase::kFailed;
    end_staying();
  }
}

void Engine::unwind(const std::shared_ptr<Call>& call) noexcept {
  const std::scoped_lock lock(mutex_);
  try {
    const bool was_forward = phase_ == Phase::kForward;
    give_up(call);
    // Now and not at the next call: ranks that have not failed yet still need this one.
    if (was_forward) close_failed_pass();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The first exception says more. A broken channel will report itself at its next use.
  }
}

void Engine::recover() {
  const std::scoped_lock lock(mutex_);
  // A traceback keeps alive the frame of a compiled graph, and with it the call that it entered.
  if (!forward_stack_.empty()) give_up(std::shared_ptr(forward_stack_.front().call));
  if (phase_ == Phase::kBackward && !autograd_is_running()) abandon_backward();
  close_failed_pass();
}

void Engine::unshard(Unit& unit) {
  const std::scoped_lock lock(mutex_);
  const bool alone =
      phase_ != Phase::kForward && !(phase_ == Phase::kBackward && autograd_is_running());
  if (alone) open_forward(unit, comm::GatherFor::kUser, Caller::kUnshard);
  try {
    admit(unit, Caller::kUnshard);
    for (const auto& group : unit.groups()) {
      traffic_->gather_current(*group);
      group->hold(collector_for(root_));
    }
  } catch (...) {
    if (alone) close_forward();
    throw;
  }
  if (alone) close_forward();
}

void Engine::reshard(Unit& unit) {
  const std::scoped_lock lock(mutex_);
  for (const auto& group : unit.groups()) {
    if (phase_ == Phase::kIdle) group->keep_own_writes();
    group->end_hold();
    group->set_resting_view(View::kLeaves);
    group->release();
  }
}

void Engine::keep_writes(Group& group) {
  const std::scoped_lock lock(mutex_);
  if (phase_ == Phase::kIdle && group.is_gathered()) group.keep_own_writes();
}

void Engine::before_step(Group& group, const std::vector<size_t>& params) {
  const std::scoped_lock lock(mutex_);
  keep_writes(group);
  group.note_step(params);
}

}  // namespace shardkit::fsdp
