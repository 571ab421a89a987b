#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "shardkit/fsdp/group.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {
namespace {

void check_can_be_completed(const Group::Param& param, Gradient::Fate fate) {
  if (fate == Gradient::Fate::kEdited) {
    fail("the gradient of ", param.title, " was edited in place while a part of it was not yet ",
         "synced. Clip and scale only after a backward with sync; zero_grad() starts afresh");
  }
  if (fate == Gradient::Fate::kLost) {
    fail("the gradient of ", param.title, " is incomplete, since a backward failed while earlier ",
         "ones were not yet synced; zero_grad() starts afresh");
  }
}

/// An optimizer that was given the whole would find no gradient in it, and silently pass it by.
void refuse_steps_on_whole(Group::Param& param) {
  const at::Tensor& whole = param.whole.tensor();
  if (!param.no_gradient.defined() || param.no_gradient.dtype() != whole.dtype()) {
    param.no_gradient =
        tensor::over(at::DataPtr(nullptr, whole.device()), whole.sizes(), whole.scalar_type());
    tensor::release(param.no_gradient,
                    concat("shardkit: the gradient of ", param.title, " is in its shard, not in ",
                           "the module's member. Build the optimizer after sharding, from the "
                           "sharded model's parameters()"));
  }
  whole.mutable_grad() = param.no_gradient;
}

}  // namespace

void Group::collect(Param& param, at::Tensor gradient) {
  if (!param.in_reductions) {
    if (!param.shard.leaf().requires_grad()) return;
    fail("backward: ", param.title,
         " was frozen when this forward began, or in an earlier backward of it; run forward again");
  }
  at::Tensor plain = param.shard.face().plain_gradient(gradient);
  gradient.reset();
  param.gradient.collect(std::move(plain), param.spec.reduce_dtype);
}

void Group::collect_copy(size_t index, const at::Tensor& gradient) {
  Param& param = *params_[index];
  const at::ScalarType dtype = param.spec.reduce_dtype;
  collect(param, site_.pool->empty(gradient.sizes(), dtype, gradient.device()).copy_(gradient));
}

bool Group::has_pending() const {
  return std::ranges::any_of(params_, [](const auto& p) { return p->gradient.is_pending(); });
}

void Group::review_pending(Marks& marks) const {
  for (size_t i = 0; i < params_.size(); ++i) {
    const Gradient::Fate fate = params_[i]->gradient.fate();
    check_can_be_completed(*params_[i], fate);
    if (fate == Gradient::Fate::kCleared) marks[mark_of(i)] = true;
  }
}

void Group::resume_pending(const Marks& marks) {
  for (size_t i = 0; i < params_.size(); ++i) params_[i]->gradient.resume(marks[mark_of(i)]);
}

void Group::check_synced(const std::vector<size_t>& params) const {
  for (const size_t i : params) {
    const Param& param = *params_.at(i);
    if (!param.gradient.is_pending() || param.gradient.fate() == Gradient::Fate::kCleared) continue;
    fail("the gradient of ", param.title, " is incomplete, since the last backward ran without ",
         "sync. Turn sync and the all-reduce on for the last backward before you clip or step, "
         "or drop what has been accumulated with zero_grad()");
  }
}

bool Group::reduces_across_replicas() const {
  return settings.across_replicas || site_.position.replicas == 1;
}

bool Group::needs_reduce() {
  if (!bank_) return false;
  bool needed = false;
  for (const auto& param : params_) {
    // A view of a released whole, made outside its unit's calls, gives it an ordinary gradient.
    at::Tensor& stray = param->whole.tensor().mutable_grad();
    if (stray.defined() && !stray.is_same(param->no_gradient)) {
      collect(*param, std::exchange(stray, {}));
    }
    needed |= param->gradient.needs_reduce(reduces_across_replicas());
  }
  return needed && settings.sync;
}

void Group::start_reduce(bool across_replicas, bool contribute) {
  comm::Reduction reduction{.scale = 1 / settings.divide_factor.value_or(site_.position.size()),
                            .across_replicas = across_replicas};
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = *params_[i];
    if (!param.in_reductions) continue;
    reduction.items.push_back(contribute ? param.gradient.take(*site_.pool, across_replicas)
                                         : comm::Reduction::Item());
    reduction.items.back().param = i;
    costs.bytes_reduced += site_.transport->elements_sent(param.spec.split, across_replicas) *
                           static_cast<int64_t>(c10::elementSize(param.spec.reduce_dtype));
  }
  ++costs.reductions;
  bank().start_reduce(std::move(reduction));
}

void Group::mark_collected(Marks& marks) const {
  for (size_t i = 0; i < params_.size(); ++i) {
    marks[mark_of(i)] = params_[i]->gradient.was_collected();
  }
}

void Group::mark_unused(Marks& marks) const {
  if (!settings.zeros_for_unused || !settings.sync || !bank_) return;
  for (size_t i = 0; i < params_.size(); ++i) {
    if (params_[i]->in_reductions) marks[mark_of(i)] = true;
  }
}

bool Group::commit(const Marks& marks, std::vector<std::function<void()>>& hooks) {
  namespace autograd = torch::autograd::impl;
  const bool synced = settings.sync && reduces_across_replicas();
  // Every rank sees the same marks, so all decide alike whether this backward concerned the group.
  const auto first = marks.begin() + static_cast<ptrdiff_t>(mark_of(0));
  const auto last = first + static_cast<ptrdiff_t>(params_.size());
  const bool concerned = std::find(first, last, true) != last;
  for (size_t i = params_.size(); i-- > 0;) {
    Param& param = *params_[i];
    const bool used = marks[mark_of(i)];
    if (param.gradient.commit(used, synced)) {
      const at::Tensor leaf = param.shard.leaf();
      for (const at::Tensor& hooked : {param.whole.tensor(), leaf}) {
        if (!autograd::post_acc_grad_hooks(hooked)) continue;
        hooks.emplace_back([=] { (*autograd::post_acc_grad_hooks(hooked))(leaf); });
      }
      if (!param.shard.face().checks_steps()) refuse_steps_on_whole(param);
    }
    if (concerned) param.gate = {};
    if (concerned && !used && !param.gradient.is_pending()) {
      param.in_reductions = param.in_reductions && param.shard.leaf().requires_grad();
    }
  }
  update_faces();
  was_held_ = false;
  return concerned;
}

void Group::abandon_gradients() {
  for (size_t i = 0; bank_ && i < params_.size(); ++i) {
    params_[i]->gradient.abandon();
    params_[i]->whole.tensor().mutable_grad().reset();
  }
}

}  // namespace shardkit::fsdp
