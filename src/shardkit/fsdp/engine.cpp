#include "shardkit/fsdp/engine.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

namespace shardkit::fsdp {
namespace {

MeshContext context_of(const comm::MeshState& mesh) {
  return {mesh.position, mesh.device, mesh.channel, mesh.transport};
}

}  // namespace

std::shared_ptr<Engine> Engine::of(comm::MeshState& mesh) {
  if (!mesh.engine) mesh.engine = std::make_shared<Engine>(mesh);
  return mesh.engine;
}

Engine::Engine(const comm::MeshState& mesh) : registry_(context_of(mesh)), streams_(mesh.device) {}

std::shared_ptr<ParamGroup> Engine::make_group(const comm::MeshState& mesh, const std::string& name,
                                               const ParamList& params,
                                               const GroupOptions& options) {
  const Turn turn(*this);
  close_failed_pass();
  const auto collect = [weak = weak_from_this()](ParamGroup& group, Gradient& part,
                                                 at::Tensor gradient) {
    const auto engine = weak.lock();
    if (!engine) return;
    const Turn turn(*engine);
    engine->join_backward(group.root.lock()).collect(group, part, std::move(gradient));
  };
  return registry_.make(context_of(mesh), name, params, options, collect);
}

void Engine::set_params(const std::shared_ptr<ParamGroup>& group, const ParamList& params) {
  const Turn turn(*this);
  close_failed_pass();
  registry_.set_params(group, params);
}

// Opening and closing passes.

PassExecutor& Engine::executor() const {
  if (is_idle()) fail("a unit was called inside a pass that has failed");
  return forward_ ? forward_->executor() : backward_->executor();
}

std::weak_ptr<Unit> Engine::root() const {
  if (is_idle()) return {};
  return forward_ ? forward_->root() : backward_->root();
}

void Engine::open_forward(Unit& root, comm::GatherFor purpose, Caller caller) {
  if (backward_) abandon();
  close_failed_pass();
  forward_ = std::make_shared<ForwardPass>(registry_, root, purpose, caller);
  phase_ = Phase::kForward;
  for (const auto& group : registry_.living()) group->unsharded.note_earlier_writes();
}

void Engine::open_backward(const std::shared_ptr<Unit>& root, ScheduleKey::Kind kind) {
  close_failed_pass();
  backward_ = std::make_shared<BackwardPass>(registry_, root, kind);
  phase_ = Phase::kBackward;
  for (const auto& group : registry_.living()) group->unsharded.note_earlier_writes();
}

BackwardPass& Engine::join_backward(const std::shared_ptr<Unit>& root) {
  if (forward_) {
    fail("backward through a sharded unit cannot run inside the forward of another on its mesh");
  }
  const bool outermost = !backward_;
  if (outermost) open_backward(root, ScheduleKey::kBackward);
  const int task = torch::autograd::get_current_graph_task_id();
  if (!backward_->add_task(task)) return *backward_;

  const auto if_still_open = [weak = weak_from_this(),
                              pass = std::weak_ptr(backward_)](const auto& action) {
    const auto engine = weak.lock();
    if (!engine) return;
    const Turn turn(*engine);
    if (engine->backward_ && engine->backward_ == pass.lock()) action(*engine);
  };
  if (outermost) {
    const auto on_failure = on_destruction([=] { if_still_open([](Engine& e) { e.abandon(); }); });
    at_end_of_backward(
        [if_still_open, on_failure] { if_still_open([](Engine& e) { e.close(e.backward_); }); });
  } else {
    at_end_of_backward([=] { if_still_open([&](Engine& e) { e.backward_->end_task(task); }); });
  }
  return *backward_;
}

template <typename Pass>
void Engine::close(std::shared_ptr<Pass>& open) {
  PassFlags flags;
  try {
    flags = open->close();
  } catch (...) {
    abandon();
    throw;
  }
  phase_ = Phase::kIdle;
  std::exchange(open, nullptr)->commit(flags);
}

void Engine::abandon() {
  phase_ = Phase::kFailed;
  failed_ = forward_ ? std::exchange(forward_, nullptr)->abandon()
                     : std::exchange(backward_, nullptr)->abandon();
  for (const auto& group : registry_.living()) group->unsharded.undo_writes_of_pass();
}

void Engine::close_failed_pass() {
  if (!failed_) return;
  // If it runs out of memory, the pass stays for the next call to close.
  if (!failed_->is_over()) failed_->close({/*kFailedFlag=*/true});
  failed_.reset();
  phase_ = Phase::kIdle;
}

void Engine::recover() {
  const Turn turn(*this);
  // A traceback keeps alive the frame of a compiled graph, and with it the call that it entered.
  if (!calls_.empty()) give_up(std::shared_ptr(calls_.front().call));
  if (backward_ && !autograd_is_running()) abandon();
  close_failed_pass();
}

void Engine::finish_backward(Unit& root) {
  const Turn turn(*this);
  if (backward_ && !autograd_is_running()) abandon();
  if (!is_idle())
    fail("the backward of unit ", quote(root.name()), " cannot be finished in a pass");
  // Every rank has the same gradients pending.
  const auto is_due = [](auto& g) {
    return g->gradients.settings.sync && g->gradients.has_pending();
  };
  if (std::ranges::any_of(root.groups_in_tree(), is_due)) {
    open_backward(root.shared_from_this(), ScheduleKey::kFinishBackward);
    close(backward_);
  }
  if (root.group().unsharded.reshard_after_backward) reshard(root);
}

// Calls.

std::shared_ptr<Call> Engine::begin_call(Unit& unit, bool with_gradients, Caller caller) {
  if (calls_.empty() && autograd_is_running()) {
    join_backward(unit.shared_from_this());  // Activation checkpointing is recomputing.
  } else if (calls_.empty()) {
    open_forward(unit, with_gradients ? comm::GatherFor::kForward : comm::GatherFor::kInference,
                 caller);
  }
  auto call = std::make_shared<Call>(Call{.unit = unit.weak_from_this(),
                                          .root = root(),
                                          .begin = ++clock_,
                                          .first_node = at::sequence_number::peek()});
  calls_.push_back({call, unit.shared_from_this()});
  return call;
}

std::shared_ptr<Call> Engine::enter(Unit& unit, Caller caller) {
  const Turn turn(*this);
  const bool with_gradients = at::GradMode::is_enabled();
  std::shared_ptr<Call> call = begin_call(unit, with_gradients, caller);
  try {
    if (forward_) forward_->admit(unit, caller);
    for (const auto& group : unit.groups()) {
      call->uses.push_back(forward_ ? forward_->use(group, *call, with_gradients)
                                    : Call::Use{.group = group, .first = true});
    }
    calls_.back().pin(with_gradients);
    if (backward_) backward_->release_recomputed();
    for (const auto& group : unit.groups()) executor().gather_current(*group);
  } catch (...) {
    unwind(call);
    throw;
  }
  return call;
}

RunningCall& Engine::top_call(const Call& call) {
  if (calls_.empty() || calls_.back().call.get() != &call) {
    fail("units on one mesh were called from two threads at once");
  }
  return calls_.back();
}

RunningCall Engine::pop_call(const Call& call) {
  RunningCall running = std::move(top_call(call));
  calls_.pop_back();
  running.call->end = ++clock_;
  running.unpin();
  return running;
}

/// Hooks the call's outputs. Returns whether that covers every way into its graph.
bool Engine::watch_outputs(const std::shared_ptr<Call>& call, const Outputs& outputs) {
  if (at::sequence_number::peek() == call->first_node) return true;
  // A torch.func transform wraps the outputs, and with them the nodes that backward will pass.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return false;
  }
  bool watched = false;
  const auto watch = [&](const at::Tensor& tensor) {
    const NodePtr& node = tensor.grad_fn();
    // An input that is passed through belongs to an earlier call.
    if (!node || node->sequence_nr() < call->first_node) return;
    before_node(node, [weak = weak_from_this(), call] {
      if (const auto engine = weak.lock()) engine->before_backward_of(call);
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
  const Turn turn(*this);
  const bool backward_may_follow = at::GradMode::is_enabled();
  const auto is_returned = [&](const std::shared_ptr<ParamGroup>& group) {
    return std::ranges::any_of(
        outputs.tensors, [&](const at::Tensor& t) { return group->unsharded.is_aliased_by(t); });
  };
  const RunningCall& top = top_call(*call);
  const bool needed = (backward_may_follow && !watch_outputs(call, outputs)) ||
                      std::ranges::any_of(top.groups, is_returned);
  if (forward_) forward_->end_call(top, outputs, needed, /*outermost=*/calls_.size() == 1);
  const RunningCall running = pop_call(*call);
  const bool keep = needed || outputs.stay_unsharded ||
                    (backward_may_follow && !running.unit->reshards_after_forward());
  for (const auto& group : running.groups) {
    if (keep || (backward_may_follow && group->unsharded.kept_by_budget)) continue;
    backward_ ? backward_->keep_recomputed(group) : group->unsharded.release();
  }
  if (!forward_ || !calls_.empty()) return;
  close(forward_);
  for (const auto& group : running.unit->groups_in_tree()) group->unsharded.update_view();
}

void Engine::give_up(const std::shared_ptr<Call>& call) noexcept {
  const Turn turn(*this);
  // Calls that a compiled graph entered inside this one may not have been given up yet.
  while (std::ranges::find(calls_, call, &RunningCall::call) != calls_.end()) {
    for (const auto& group : pop_call(*calls_.back().call).groups) group->unsharded.release();
    if (forward_ && calls_.empty()) abandon();
  }
}

void Engine::unwind(const std::shared_ptr<Call>& call) noexcept {
  const Turn turn(*this);
  try {
    const bool was_forward = forward_ != nullptr;
    give_up(call);
    // Now and not at the next call: ranks that have not failed yet still need this one.
    if (was_forward) close_failed_pass();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The first exception says more. A broken channel will report itself at its next use.
  }
}

void Engine::before_backward_of(const std::shared_ptr<Call>& call) {
  const Turn turn(*this);
  const std::shared_ptr<Unit> unit = call->unit.lock();
  if (!unit) return;
  if (at::GradMode::is_enabled()) {
    fail("backward: create_graph is not supported through unit ", quote(unit->name()),
         ", since the new graph would outlive the gathered weights");
  }
  join_backward(call->root.lock()).begin_call(call, unit);
}

void Engine::gather_for_backward(Unit& unit) {
  const Turn turn(*this);
  for (const auto& group : unit.groups())
    join_backward(group->root.lock()).executor().gather(*group);
}

// Compiled graphs.

std::shared_ptr<Call> Engine::enter_compiled(Unit& unit, bool with_gradients) {
  const Turn turn(*this);
  if (autograd_is_running()) return nullptr;  // Backward is a pass already.
  return begin_call(unit, with_gradients, Caller::kCompiledGraph);
}

std::vector<at::Tensor> Engine::gather_copies(Unit& unit, bool with_gradients) {
  const Turn turn(*this);
  if (calls_.empty() && autograd_is_running()) {
    join_backward(unit.compiled_root.lock()).begin_compiled_node();
  }
  const std::shared_ptr<Call> call = begin_call(unit, with_gradients, Caller::kCompiledGraph);
  std::vector<at::Tensor> copies;
  try {
    if (forward_) {
      unit.compiled_root = root();
      forward_->admit(unit, Caller::kCompiledGraph);
    }
    for (const auto& group : unit.groups()) {
      std::ranges::move(executor().gather_copies(*group), std::back_inserter(copies));
      if (!group->unsharded.is_held()) continue;
      group->unsharded.end_hold();
      group->unsharded.release();
    }
  } catch (...) {
    unwind(call);
    throw;
  }
  pop_call(*call);
  if (forward_ && calls_.empty()) close(forward_);
  return copies;
}

void Engine::reduce_copies(Unit& unit, const std::vector<at::Tensor>& gradients) {
  const Turn turn(*this);
  join_backward(unit.compiled_root.lock()).begin_compiled_node();
  size_t next = 0;
  for (const auto& group : unit.groups()) {
    for (size_t param = 0; param < group->size() && next < gradients.size(); ++param) {
      const at::Tensor& gradient = gradients[next++];
      if (gradient.defined()) group->gradients.collect_copy(param, gradient);
    }
    executor().reduce(*group);
  }
}

// The user's own calls.

void Engine::unshard(Unit& unit) {
  const Turn turn(*this);
  const bool alone = !forward_ && !(backward_ && autograd_is_running());
  if (alone) open_forward(unit, comm::GatherFor::kUser, Caller::kUnshard);
  try {
    if (forward_) forward_->admit(unit, Caller::kUnshard);
    for (const auto& group : unit.groups()) {
      executor().gather_current(*group);
      group->root = root();
      group->unsharded.hold();
    }
  } catch (...) {
    if (alone) close(forward_);
    throw;
  }
  if (alone) close(forward_);
}

void Engine::reshard(Unit& unit) {
  const Turn turn(*this);
  for (const auto& group : unit.groups()) {
    if (is_idle()) group->unsharded.apply_local_writes();
    group->unsharded.end_hold();
    group->unsharded.set_resting_view(View::kSharded);
    group->unsharded.release();
  }
}

void Engine::keep_writes(ParamGroup& group) {
  const Turn turn(*this);
  if (is_idle() && group.unsharded.is_gathered()) group.unsharded.apply_local_writes();
}

void Engine::before_step(ParamGroup& group, const std::vector<size_t>& params) {
  const Turn turn(*this);
  keep_writes(group);
  group.note_step(params);
}

}  // namespace shardkit::fsdp
