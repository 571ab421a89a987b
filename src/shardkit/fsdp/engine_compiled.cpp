// What compiled graphs ask of the engine. They hold their own copies of the wholes, so nothing is
// pinned, and the compiler decides when a copy is freed.
#include <torch/csrc/autograd/function.h>

#include <utility>

#include "shardkit/fsdp/engine.h"

namespace shardkit::fsdp {

std::shared_ptr<Call> Engine::enter_compiled(Unit& unit, bool with_gradients) {
  const std::scoped_lock lock(mutex_);
  if (autograd_is_running()) return nullptr;  // Backward is a pass already.
  return begin_call(unit, with_gradients, Caller::kCompiledGraph);
}

void Engine::join_compiled_backward(Unit& unit) {
  join_backward(unit.last_root.lock());
  release_lingering();
  // Calls that began after the graph ran are done, as in `before_backward_of`.
  const int task = torch::autograd::get_current_graph_task_id();
  if (const auto node = torch::autograd::get_current_node()) {
    finish_calls([&](const Running& other) {
      return other.task == task && other.call->first_node > node->sequence_nr();
    });
  }
}

std::vector<at::Tensor> Engine::gather_copies(Unit& unit, bool with_gradients) {
  const std::scoped_lock lock(mutex_);
  if (forward_stack_.empty() && autograd_is_running()) join_compiled_backward(unit);
  const std::shared_ptr<Call> call = begin_call(unit, with_gradients, Caller::kCompiledGraph);
  std::vector<at::Tensor> wholes;
  try {
    if (phase_ == Phase::kForward) unit.last_root = root_;
    admit(unit, Caller::kCompiledGraph);
    for (const auto& group : unit.groups()) {
      for (at::Tensor& whole : traffic_->gather_copies(*group)) wholes.push_back(std::move(whole));
      if (!group->is_held()) continue;
      group->end_hold();
      group->release();
    }
  } catch (...) {
    unwind(call);
    throw;
  }
  pop_call(*call);
  if (phase_ == Phase::kForward && forward_stack_.empty()) close_forward();
  return wholes;
}

void Engine::reduce_copies(Unit& unit, const std::vector<at::Tensor>& gradients) {
  const std::scoped_lock lock(mutex_);
  join_compiled_backward(unit);
  size_t next = 0;
  for (const auto& group : unit.groups()) {
    for (size_t param = 0; param < group->size() && next < gradients.size(); ++param) {
      const at::Tensor& gradient = gradients[next++];
      if (gradient.defined()) group->collect_copy(param, gradient);
    }
    traffic_->reduce(*group);
  }
}

}  // namespace shardkit::fsdp
