#include "shardkit/fsdp/gradient.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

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

/// Of a complex tensor, the real part.
at::Tensor first_element(const at::Tensor& tensor) {
  return tensor::reinterpret(tensor, c10::toRealValueType(tensor.scalar_type()), {}, {}, 0);
}

bool has_no_bit_set(const at::Tensor& tensor) {
  const at::Tensor first = first_element(tensor);
  return tensor::same_bits(first, at::zeros_like(first)) &&
         !tensor::element_bytes(tensor).any().item<bool>();
}

}  // namespace

GradWatch::GradWatch(const Shard& shard, const std::string& name)
    : grad_(shard.leaf().grad()), local_(shard.face().local_of(grad_)) {
  // Zeros that are scaled, as by clipping, must differ from zeros that are written, as by
  // zero_grad. So if the first element is zero it becomes -0, which a product keeps.
  if (local_.numel() > 0) first_element(local_).neg_().add_(0).neg_();
  watch_.watch(grad_, local_);
  if (shard.face().checks_steps()) {
    watch_.watch_memory();
    return;
  }
  refusal_ = concat("shardkit: the gradient of ", name, " was read after a backward without sync, ",
                    "so most of it is still on the ranks. Turn sync on for the last backward "
                    "before you clip or step");
  tensor::forbid_reading(local_, refusal_);
}

GradWatch::~GradWatch() {
  if (!refusal_.empty()) tensor::allow_reading(local_);
}

GradWatch::Fate GradWatch::fate(const Shard& shard) const {
  const at::Tensor grad = shard.leaf().grad();
  if (!grad.defined()) return Fate::kCleared;
  const bool edited = !grad.is_same(grad_) || watch_.saw_edit();
  // On a device the host would wait to look, so it does only if there is cause.
  const bool touched = edited || watch_.saw_alias() || watch_.saw_write_access() ||
                       !tensor::EditWatch::can_watch_memory();
  if (!touched && !local_.is_cpu()) return Fate::kKept;
  const at::Tensor local = shard.face().local_of(grad);
  if (local.numel() == 0) return edited ? Fate::kCleared : Fate::kKept;

  if (!refusal_.empty()) tensor::allow_reading(local_);
  const bool cleared = has_no_bit_set(local);
  if (!refusal_.empty()) tensor::forbid_reading(local_, refusal_);
  if (cleared) return Fate::kCleared;
  return edited ? Fate::kEdited : Fate::kKept;
}

Gradient::~Gradient() {
  drop();
}

void Gradient::collect(at::Tensor whole, at::ScalarType reduce_dtype) {
  collected_ = true;
  whole = with_real_bytes(std::move(whole));
  if (!shard_.order().is_row_major()) whole = shard_.order().to_memory(whole);
  if (!unreduced_.defined()) {
    unreduced_ = std::move(whole);
    owns_unreduced_ = false;
    return;
  }
  if (!owns_unreduced_) {
    unreduced_ = unreduced_
                     .to(reduce_dtype, /*non_blocking=*/false,
                         /*copy=*/!nobody_else_sees(unreduced_), at::MemoryFormat::Contiguous)
                     .contiguous();
    owns_unreduced_ = true;
  }
  unreduced_.add_(whole);
}

comm::Reduction::Item Gradient::take(tensor::Pool& pool, bool across_replicas) {
  comm::Reduction::Item item{
      .whole = std::exchange(unreduced_, {}), .accumulate = true, .held_back = held_back_};
  taken_ = true;
  within_replica_ = !across_replicas;
  const at::Tensor leaf = shard_.leaf();
  if (!leaf.requires_grad() && !is_pending()) return item;
  const at::Tensor& shard = shard_.values();
  // A hook on the leaf must see the new gradient apart from the old.
  if (!fresh_.defined() && leaf.grad().defined() && torch::autograd::impl::hooks(leaf).empty()) {
    at::Tensor local = shard_.order().to_memory(shard_.face().local_of(leaf.grad()));
    if (local.is_contiguous() && local.sizes() == shard.sizes() && local.dtype() == shard.dtype() &&
        local.device() == shard.device()) {
      item.target = std::move(local);
      return item;
    }
  }
  if (!fresh_.defined()) {
    fresh_ = pool.empty(shard.sizes(), shard.scalar_type(), shard.device());
    item.accumulate = false;
  }
  item.target = fresh_;
  return item;
}

bool Gradient::commit(bool used, bool synced) {
  const at::Tensor fresh = std::exchange(fresh_, {});
  collected_ = taken_ = false;
  const at::Tensor leaf = used || is_pending() ? shard_.leaf() : at::Tensor();
  // What was computed before a parameter was frozen still counts.
  if (!is_pending() && !(used && leaf.requires_grad())) {
    drop();
    return false;
  }

  at::Tensor& grad = leaf.mutable_grad();
  std::vector<at::Tensor> sum = {has_hooks(leaf) ? take_direct_gradient(leaf) : at::Tensor()};
  if (fresh.defined() || sum[0].defined()) {
    const at::Tensor reduced = fresh.defined() ? shard_.like_leaf(fresh) : at::zeros_like(leaf);
    sum[0] = sum[0].defined() ? reduced.add_(sum[0]) : reduced;
    for (const auto& hook : torch::autograd::impl::hooks(leaf)) sum = (*hook)(sum);
    grad = grad.defined() ? grad.add_(sum[0]) : sum[0];
  }
  if (!grad.defined()) {
    grad = shard_.like_leaf(at::zeros(shard_.values().sizes(), shard_.values().options()));
  }
  synced ? drop() : become_pending();
  return synced;
}

void Gradient::become_pending() {
  // It could be a buffer of the user's, such as the argument of backward().
  if (unreduced_.defined() && !owns_unreduced_ && !nobody_else_sees(unreduced_)) {
    unreduced_ = unreduced_.clone();
  }
  watch_.emplace(shard_, name_);
  if (gate_) return;
  // A penalty on the weights may have a backward of its own, which adds to `grad` in place.
  gate_ = wrap_accumulation(shard_.leaf(), [this](const std::function<void()>& accumulate) {
    if (!watch_) return accumulate();
    known_fate_ = fate();
    watch_.reset();
    accumulate();
    watch_.emplace(shard_, name_);
  });
}

void Gradient::drop() {
  unreduced_.reset();
  held_back_->reset();
  within_replica_ = false;
  watch_.reset();
  known_fate_ = Fate::kKept;
  if (gate_) unwrap_accumulation(std::exchange(gate_, {}));
}

void Gradient::abandon() {
  fresh_.reset();
  const bool mixed = std::exchange(taken_, false) | std::exchange(collected_, false);
  if (watch_) return;  // That backward never began here.
  if (!is_pending() || !shard_.leaf().grad().defined()) return drop();
  if (mixed) known_fate_ = Fate::kLost;
  watch_.emplace(shard_, name_);
}

Gradient::Fate Gradient::fate() const {
  if (!watch_ || known_fate_ == Fate::kCleared) return known_fate_;
  const GradWatch::Fate seen = watch_->fate(shard_);
  if (seen == GradWatch::Fate::kCleared) return Fate::kCleared;
  return seen == GradWatch::Fate::kEdited ? Fate::kEdited : known_fate_;
}

void Gradient::resume(bool cleared) {
  cleared ? drop() : watch_.reset();
}

}  // namespace shardkit::fsdp
