#include <algorithm>
#include <utility>

#include "shardkit/fsdp/group.h"

namespace shardkit::fsdp {

void Group::collect(size_t index, at::Tensor gradient) {
  Param& param = params_[index];
  if (!param.in_reductions) {
    if (!param.face->leaf().requires_grad()) return;
    fail("backward: ", quote(param.name), " of unit ", quote(name_),
         " was frozen during an earlier backward of this graph; run forward again");
  }
  at::Tensor plain = param.face->plain_gradient(gradient);
  gradient.reset();
  param.gradient.collect(std::move(plain), param.spec.reduce_dtype);
}

void Group::collect_copy(size_t index, const at::Tensor& gradient) {
  const at::ScalarType dtype = params_[index].spec.reduce_dtype;
  collect(index, site_.pool->empty(gradient.sizes(), dtype, gradient.device()).copy_(gradient));
}

bool Group::review_pending() {
  bool edited = false;
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = params_[i];
    if (!param.gradient.is_pending()) continue;
    const Gradient::Fate fate = param.gradient.review(*param.face);
    if (fate != Gradient::Fate::kKept) bank_->drop_held_back(i);
    edited |= fate == Gradient::Fate::kEdited;
  }
  return edited;
}

bool Group::needs_reduce() {
  if (!bank_) return false;
  bool needed = false;
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = params_[i];
    // A whole that was used outside its unit's calls has an ordinary gradient.
    if (param.whole.grad().defined()) collect(i, std::exchange(param.whole.mutable_grad(), {}));
    needed |= param.gradient.has_unreduced() ||
              (param.gradient.is_pending() && settings.across_replicas && !reduced_across_);
  }
  return needed && settings.sync;
}

void Group::start_reduce(bool across_replicas, bool contribute) {
  comm::Reduction reduction{.scale = 1 / settings.divide_factor.value_or(site_.position.size()),
                            .across_replicas = across_replicas};
  for (size_t i = 0; i < params_.size(); ++i) {
    Param& param = params_[i];
    if (!param.in_reductions) continue;
    reduction.items.push_back(contribute
                                  ? param.gradient.take(*param.face, param.shard, *site_.pool)
                                  : comm::Reduction::Item());
    reduction.items.back().param = i;
    costs.bytes_reduced += site_.transport->elements_sent(param.spec.split, across_replicas) *
                           static_cast<int64_t>(c10::elementSize(param.spec.reduce_dtype));
  }
  ++costs.reductions;
  reduced_across_ = contribute && across_replicas;
  bank().start_reduce(std::move(reduction));
}

void Group::mark_collected(std::vector<bool>& marks) const {
  for (size_t i = 0; i < params_.size(); ++i) {
    marks[first_mark_ + i] = params_[i].gradient.was_collected();
  }
}

bool Group::commit(const std::vector<bool>& marks, std::vector<at::Tensor>& complete) {
  const bool synced = settings.sync && (settings.across_replicas || site_.position.replicas == 1);
  // Every rank sees the same marks, so all decide alike whether this backward concerned the group.
  const auto first = marks.begin() + static_cast<ptrdiff_t>(first_mark_);
  const auto last = first + static_cast<ptrdiff_t>(params_.size());
  const bool concerned = std::find(first, last, true) != last;
  for (size_t i = params_.size(); i-- > 0;) {
    Param& param = params_[i];
    if (concerned) param.got_gradient = marks[first_mark_ + i];
    if (param.gradient.commit(*param.face, marks[first_mark_ + i], synced)) {
      complete.push_back(param.face->leaf());
    }
    if (concerned && !param.got_gradient && !param.gradient.is_pending()) {
      param.in_reductions = param.in_reductions && param.face->leaf().requires_grad();
      bank_->drop_held_back(i);
    }
  }
  reduced_across_ = false;
  if (concerned) kept_after_backward_ = gathered_;
  update_faces();
  was_held_ = false;
  return concerned;
}

void Group::abandon_gradients() {
  reduced_across_ = false;
  for (size_t i = 0; bank_ && i < params_.size(); ++i) {
    params_[i].gradient.abandon();
    params_[i].whole.mutable_grad().reset();
    if (!params_[i].gradient.is_pending()) bank_->drop_held_back(i);
  }
}

}  // namespace shardkit::fsdp
