#include "shardkit/fsdp/engine.h"

#include <ATen/SequenceNumber.h>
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
  const size_t first_mark = std::exchange(next_mark_, next_mark_ + params.size());
  auto group = std::make_shared<Group>(next_group_++, first_mark, std::move(params), options,
                                       std::move(site));
  group->set_name(name);
  if (group->size() == 0) return group;
  groups_.emplace(group->id(), group);
  if (!group->is_on_meta()) group->adopt();
  // Users often initialise after sharding, each rank with its own seed.
  group->distrust();
  return group;
}

std::vector<std::shared_ptr<Group>> Engine::living_groups() {
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<std::shared_ptr<Group>> groups;
  for (const auto& [id, weak] : groups_) {
    if (auto group = weak.lock()) groups.push_back(std::move(group));
  }
  return groups;
}

void Engine::open(Traffic::Opening opening) {
  traffic_ = std::make_unique<Traffic>(
      std::move(opening), *site_.channel, *site_.transport, [this](uint32_t id) {
        const auto found = groups_.find(id);
        return found == groups_.end() ? nullptr : found->second.lock();
      });
  ++pass_number_;
}

void Engine::open_forward(Unit& root, comm::GatherFor purpose) {
  if (phase_ == Phase::kBackward) abandon_backward();
  close_failed_pass();
  const bool for_user = purpose == comm::GatherFor::kUser;
  const auto groups = for_user ? root.groups() : root.groups_in_tree();
  open({.operation = concat(for_user ? "unshard" : "forward", " of unit ", quote(root.name()), " #",
                            root.id()),
        .purpose = purpose,
        .prefetch = root.prefetch_in_tree(),
        .script =
            for_user ? std::make_shared<schedule::Script>() : root.script(Unit::Course::kForward),
        .inspected = groups});
  phase_ = Phase::kForward;
  root_ = root.weak_from_this();
  for (const auto& group : groups) {
    group->release_if_outdated();
    group->last_inspected = pass_number_;
  }
}

void Engine::close_forward() {
  try {
    if (!traffic_->is_over()) traffic_->close({});
  } catch (...) {
    traffic_->abandon();
    phase_ = Phase::kFailed;
    throw;
  }
  traffic_.reset();
  phase_ = Phase::kIdle;
}

void Engine::review_forward(Unit& root) {
  root.spend_memory_budget(pass_number_);
  for (const auto& group : root.groups_in_tree()) {
    group->update_faces();
    // A gather may have started before the write, and over shared memory a peer may read after it.
    if (const std::string* name = group->edited_leaf()) {
      fail("forward: the shard of ", quote(*name), " of unit ", quote(group->name()),
           " was written to inside the forward of unit ", quote(root.name()),
           ", while other ranks may be reading it; write to it before or after that call");
    }
  }
}

/// For a unit that is called inside another without being part of it.
void Engine::admit(Group& group) {
  if (std::exchange(group.last_inspected, pass_number_) == pass_number_) return;
  group.release_if_outdated();
  if (std::string signature; !group.inspect(signature)) return;
  // It is called alike on every rank, or the channel says that it is not.
  site_.transport->settle();
  site_.channel->barrier(concat("the first call of unit ", quote(group.name())));
  group.adopt();
  site_.channel->barrier("fully_shard");
}

void Engine::pin(Running& running, bool with_gradients) {
  for (const auto& [weak_group, first] : running.call->uses) {
    std::shared_ptr<Group> group = weak_group.lock();
    std::shared_ptr<const Group::Collect> collect;
    if (with_gradients) {
      collect = std::make_shared<const Group::Collect>(
          [weak_engine = weak_from_this(), weak_group, root = running.call->root](
              size_t param, at::Tensor gradient) {
            const auto engine = weak_engine.lock();
            const auto owner = weak_group.lock();
            if (!engine || !owner) return;
            const std::scoped_lock lock(engine->mutex_);
            engine->join_backward(root.lock());
            owner->collect(param, std::move(gradient));
          });
    }
    group->pin(collect);
    running.groups.push_back(std::move(group));
  }
}

std::shared_ptr<Call> Engine::begin_call(Unit& unit, bool with_gradients) {
  if (forward_stack_.empty() && autograd_is_running()) {
    join_backward(unit.shared_from_this());  // Activation checkpointing is recomputing.
  } else if (forward_stack_.empty()) {
    open_forward(unit, with_gradients ? comm::GatherFor::kForward : comm::GatherFor::kInference);
  }
  auto call = std::make_shared<Call>(Call{.unit = unit.weak_from_this(),
                                          .root = root_,
                                          .begin = ++clock_,
                                          .first_node = at::sequence_number::peek()});
  forward_stack_.push_back({call, unit.shared_from_this()});
  return call;
}

std::shared_ptr<Call> Engine::enter(Unit& unit) {
  const std::scoped_lock lock(mutex_);
  const bool with_gradients = at::GradMode::is_enabled();
  std::shared_ptr<Call> call = begin_call(unit, with_gradients);
  try {
    for (const auto& group : unit.groups()) {
      if (phase_ == Phase::kForward) admit(*group);
      const bool first =
          with_gradients && std::exchange(group->last_forward, pass_number_) != pass_number_;
      if (phase_ == Phase::kForward && with_gradients) {
        group->calls_in_forward = first ? 1 : group->calls_in_forward + 1;
        group->last_call = call->begin;
      }
      call->uses.emplace_back(group, first || phase_ == Phase::kBackward);
    }
    pin(forward_stack_.back(), with_gradients);
    release_lingering();
    for (const auto& group : unit.groups()) traffic_->gather(*group);
  } catch (...) {
    unwind(call);
    throw;
  }
  return call;
}

Engine::Running Engine::pop_call(const Call& call) {
  if (forward_stack_.empty() || forward_stack_.back().call.get() != &call) {
    fail("units on one mesh were called from two threads at once");
  }
  Running running = std::move(forward_stack_.back());
  forward_stack_.pop_back();
  running.call->end = ++clock_;
  for (const auto& group : running.groups) {
    if (group->is_held()) group->hold(false);
    group->unpin();
  }
  return running;
}

/// Returns whether backward cannot enter the call unnoticed.
bool Engine::watch_outputs(const std::shared_ptr<Call>& call, const Outputs& outputs) {
  const uint64_t end_node = at::sequence_number::peek();
  if (end_node == call->first_node) return true;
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
    if (!output.defined() || !output.requires_grad()) continue;
    watch(output);
    // Editing a view in place takes its node out of the graph, but not its base's.
    if (output.is_view()) watch(at::Tensor(output._base()));
  }
  return watched && !outputs.may_hide_more;
}

void Engine::leave(const std::shared_ptr<Call>& call, const Outputs& outputs) {
  const std::scoped_lock lock(mutex_);
  const Running running = pop_call(*call);
  const bool backward_may_follow = at::GradMode::is_enabled();
  const bool watched = !backward_may_follow || watch_outputs(call, outputs);
  const bool keep = outputs.stay_gathered || !watched ||
                    (backward_may_follow && !running.unit->reshards_after_forward());
  for (const auto& group : running.groups) {
    const auto is_weight = [&](const at::Tensor& t) { return t.defined() && group->backs(t); };
    if (backward_may_follow && group->kept_by_budget) continue;
    if (keep || std::ranges::any_of(outputs.tensors, is_weight)) continue;
    phase_ == Phase::kBackward ? lingering_.push_back(group) : group->release();
  }
  if (phase_ != Phase::kForward || !forward_stack_.empty()) return;
  close_forward();
  review_forward(*running.unit);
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
  if (alone) open_forward(unit, comm::GatherFor::kUser);
  try {
    for (const auto& group : unit.groups()) {
      if (phase_ == Phase::kForward) admit(*group);
      traffic_->gather(*group);
      group->hold(true);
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
    group->hold(false);
    group->release();
  }
}

}  // namespace shardkit::fsdp
