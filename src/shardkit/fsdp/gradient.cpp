#include "shardkit/fsdp/gradient.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {
namespace {

bool nobody_else_sees(const at::Tensor& tensor) {
  if (tensor.use_count() > 1) return false;
  if (!tensor.is_view()) return tensor.storage().use_count() == 1;
  return tensor._base().use_count() == 1 && tensor.storage().use_count() == 2;
}

/// Transports read a gradient's memory, and autograd may give one that is sparse, or has a pending
/// sign or conjugation, or is zeros with no memory at all.
at::Tensor with_real_bytes(at::Tensor gradient) {
  if (gradient.layout() != at::kStrided) return gradient.to_dense();
  if (gradient._is_zerotensor()) return at::zeros(gradient.sizes(), gradient.options());
  if (gradient.is_conj() || gradient.is_neg()) return gradient.resolve_conj().resolve_neg();
  return gradient;
}

/// Whether a transport can sum into `target` in place of a tensor like `shard`.
bool can_stand_for(const at::Tensor& target, const at::Tensor& shard) {
  return target.is_contiguous() && target.sizes() == shard.sizes() &&
         target.dtype() == shard.dtype() && target.device() == shard.device();
}

}  // namespace

void Gradient::begin_forward() {
  const at::Tensor& sharded = shard_.tensor();
  in_reductions_ |= sharded.requires_grad();
  hooked_node_ =
      sharded.requires_grad() && has_hooks(sharded) ? accumulator_of(sharded) : NodePtr();
}

GradStatus Gradient::status() const {
  if (!watch_ || known_status_ == GradStatus::kCleared) return known_status_;
  const GradStatus seen = watch_->status();
  return seen == GradStatus::kUnchanged ? known_status_ : seen;
}

void Gradient::begin_backward(bool cleared) {
  cleared ? drop() : watch_.reset();
}

void Gradient::collect(at::Tensor gradient) {
  if (!in_reductions_) {
    if (!shard_.tensor().requires_grad()) return;
    fail("backward: ", shard_.full_name,
         " was frozen when this forward began, or in an earlier backward of it; run forward again");
  }
  gradient = with_real_bytes(shard_.binding->plain_gradient(shard_.index, std::move(gradient)));
  progress_ = Progress::kCollected;
  if (!shard_.order().is_row_major()) gradient = shard_.order().to_memory(gradient);
  if (local_ == Local::kNone) {
    unreduced_ = std::move(gradient);
    local_ = Local::kShared;
    return;
  }
  if (local_ == Local::kShared) {
    unreduced_ = unreduced_
                     .to(shard_.spec.reduce_dtype, /*non_blocking=*/false,
                         /*copy=*/!nobody_else_sees(unreduced_), at::MemoryFormat::Contiguous)
                     .contiguous();
    local_ = Local::kOwned;
  }
  unreduced_.add_(gradient);
}

bool Gradient::needs_reduce(bool across_replicas) {
  // A view of a released parameter, made outside its unit's calls, gives it an ordinary gradient.
  at::Tensor& stray = unsharded_.tensor().mutable_grad();
  if (stray.defined() && !stray.is_same(poisoned_grad_)) collect(std::exchange(stray, {}));
  return local_ != Local::kNone || (across_replicas && reduced_ == Reduced::kWithinReplica);
}

comm::Reduction::Item Gradient::take(tensor::Pool& pool, bool across_replicas) {
  comm::Reduction::Item item{
      .gradient = std::move(unreduced_), .accumulate = true, .held_back = held_back_};
  local_ = Local::kNone;
  progress_ = std::max(progress_, Progress::kSentOnly);
  reduced_ = across_replicas ? Reduced::kEverywhere : Reduced::kWithinReplica;
  const at::Tensor& sharded = shard_.tensor();
  if (!sharded.requires_grad() && !is_pending()) return item;
  // A hook on the parameter must see the new gradient apart from the old.
  if (!sum_.defined() && sharded.grad().defined() &&
      torch::autograd::impl::hooks(sharded).empty()) {
    item.target = shard_.order().to_memory(shard_.binding->local_of(sharded.grad()));
    if (can_stand_for(item.target, shard_.values())) return item;
  }
  if (!sum_.defined()) {
    sum_ = make_target(pool);
    item.accumulate = false;
  }
  item.target = sum_;
  return item;
}

at::Tensor Gradient::make_target(tensor::Pool& pool) {
  const at::Tensor& shard = shard_.values();
  at::Tensor target = shard_.binding->spare_gradient(shard_.index);
  if (!target.defined() || !can_stand_for(target, shard) || !shard_.order().is_row_major() ||
      target.storage().data() != last_memory_ || target.storage().nbytes() != shard.nbytes()) {
    const bool later = !shard.is_cpu() && shard.nbytes() > comm::kLargestOwnTarget;
    target = later ? tensor::over(at::DataPtr(nullptr, shard.device()), shard.sizes(),
                                  shard.scalar_type())
                   : pool.empty(shard.sizes(), shard.scalar_type(), shard.device());
  } else if (!target.is_cpu()) {
    // Only the allocator knows whether another stream still reads the old memory.
    tensor::refill(target, pool.allocate(shard.nbytes(), shard.device()));
  }
  last_memory_ = target.storage().data();
  return target;
}

void Gradient::commit(bool used, bool synced, Hooks& hooks) {
  const at::Tensor sum = std::move(sum_);
  progress_ = Progress::kUntouched;
  // What was computed before a parameter was frozen still counts.
  if (!is_pending() && !(used && shard_.tensor().requires_grad())) return drop();
  add_to_grad(sum);
  if (!synced) return become_pending();
  drop();
  for (const at::Tensor* hooked : {&unsharded_.tensor(), &shard_.tensor()}) {
    if (!torch::autograd::impl::post_acc_grad_hooks(*hooked)) continue;
    hooks.emplace_back([hooked = *hooked, sharded = shard_.tensor()] {
      (*torch::autograd::impl::post_acc_grad_hooks(hooked))(sharded);
    });
  }
  if (!shard_.binding->announces_steps()) refuse_steps_on_unsharded();
}

void Gradient::add_to_grad(const at::Tensor& sum) {
  const at::Tensor& sharded = shard_.tensor();
  at::Tensor added;
  if (sum.defined()) {
    // A reused gradient keeps its memory after `zero_grad`. The pool would keep host memory anyway.
    const bool own = sum.storage().data() == last_memory_;
    added = shard_.make_grad(sum, own && (sum.is_cpu() || sum.nbytes() <= comm::kLargestOwnTarget));
    if (!own) shared_memory_ = sum.storage().getWeakStorageImpl();
  }
  if (has_hooks(sharded)) added = run_hooks(sharded, std::move(added));
  at::Tensor& grad = shard_.tensor().mutable_grad();
  if (added.defined()) grad = grad.defined() ? grad.add_(added) : std::move(added);
  if (grad.defined()) return;
  grad = shard_.make_grad(at::zeros(shard_.values().sizes(), shard_.values().options()), false);
}

/// An optimizer that was given the unsharded parameter would find no gradient in it, and silently
/// pass it by. So it gets one that throws when it is read.
void Gradient::refuse_steps_on_unsharded() {
  const at::Tensor& tensor = unsharded_.tensor();
  if (!poisoned_grad_.defined() || poisoned_grad_.dtype() != tensor.dtype()) {
    poisoned_grad_ =
        tensor::over(at::DataPtr(nullptr, tensor.device()), tensor.sizes(), tensor.scalar_type());
    tensor::release(
        poisoned_grad_,
        concat("shardkit: the gradient of ", shard_.full_name, " is in its shard, not in ",
               "the module's member. Build the optimizer after sharding, from the "
               "sharded model's parameters()"));
  }
  tensor.mutable_grad() = poisoned_grad_;
}

void Gradient::end_graph(bool used) {
  hooked_node_ = {};
  if (!used && !is_pending()) in_reductions_ = in_reductions_ && shard_.tensor().requires_grad();
}

void Gradient::become_pending() {
  // It could be a buffer of the user's, such as the argument of backward().
  if (local_ == Local::kShared && !nobody_else_sees(unreduced_)) unreduced_ = unreduced_.clone();
  if (const auto shared = shared_memory_ ? shared_memory_->lock() : nullptr) {
    // The watch cannot tell apart the tensors of one storage.
    const at::Tensor grad = shard_.binding->local_of(shard_.tensor().grad());
    if (grad.storage().unsafeGetStorageImpl() == shared.get())
      tensor::share_memory_of(grad, grad.clone());
  }
  watch_.emplace(shard_);
  if (is_pending()) return;
  // A penalty on the weights may have a backward of its own, which adds to `grad` in place.
  pending_node_ = wrap_accumulation(shard_.tensor(), [this](const auto& accumulate) {
    if (!watch_) return accumulate();
    known_status_ = status();
    watch_.reset();
    accumulate();
    watch_.emplace(shard_);
  });
}

void Gradient::drop() {
  unreduced_.reset();
  local_ = Local::kNone;
  held_back_->reset();
  reduced_ = Reduced::kEverywhere;
  watch_.reset();
  known_status_ = GradStatus::kUnchanged;
  if (is_pending()) unwrap_accumulation(std::exchange(pending_node_, {}));
}

void Gradient::abandon() {
  unsharded_.tensor().mutable_grad().reset();
  sum_.reset();
  const bool mixed = std::exchange(progress_, Progress::kUntouched) != Progress::kUntouched;
  if (watch_) return;  // That backward never began here.
  if (!is_pending() || !shard_.tensor().grad().defined()) return drop();
  if (mixed) known_status_ = GradStatus::kLost;
  watch_.emplace(shard_);
}

}  // namespace shardkit::fsdp
