#include "shardkit/fsdp/gradient.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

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

}  // namespace

void run_post_accumulate_hooks(const at::Tensor& leaf) {
  if (const auto& hooks = torch::autograd::impl::post_acc_grad_hooks(leaf)) (*hooks)(leaf);
}

void Gradient::collect(at::Tensor whole, at::ScalarType reduce_dtype) {
  collected_ = true;
  whole = with_real_bytes(std::move(whole));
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

comm::Reduction::Item Gradient::take(const Face& face, const at::Tensor& shard,
                                     tensor::Pool& pool) {
  comm::Reduction::Item item{.whole = std::exchange(unreduced_, {}), .accumulate = true};
  const at::Tensor leaf = face.leaf();
  if (!leaf.requires_grad()) return item;
  // A hook on the leaf must see the new gradient apart from the old.
  if (!fresh_.defined() && leaf.grad().defined() && torch::autograd::impl::hooks(leaf).empty()) {
    at::Tensor local = face.local_of(leaf.grad());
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

bool Gradient::commit(const Face& face, bool used, bool synced) {
  const at::Tensor fresh = std::exchange(fresh_, {});
  collected_ = false;
  if (!used && !is_pending()) return false;
  pending_.reset();
  failed_since_ = false;
  const at::Tensor leaf = face.leaf();
  if (!leaf.requires_grad()) {
    unreduced_.reset();
    return false;
  }

  at::Tensor& grad = leaf.mutable_grad();
  if (fresh.defined()) {
    std::vector<at::Tensor> sum = {face.like_leaf(fresh)};
    for (const auto& hook : torch::autograd::impl::hooks(leaf)) sum = (*hook)(sum);
    grad = grad.defined() ? grad.add_(sum[0]) : sum[0];
  }
  if (synced) return true;

  if (!grad.defined()) grad = face.like_leaf(at::zeros_like(face.local_of(leaf)));
  pending_ = grad;
  pending_version_ = tensor::version_of(grad);
  // It could be a buffer of the user's, such as the argument of backward().
  if (unreduced_.defined() && !owns_unreduced_ && !nobody_else_sees(unreduced_)) {
    unreduced_ = unreduced_.clone();
  }
  return false;
}

void Gradient::abandon() {
  fresh_.reset();
  collected_ = false;
  failed_since_ = true;
  if (!is_pending()) unreduced_.reset();
}

Gradient::Fate Gradient::review(const Face& face) {
  const bool same = face.leaf().grad().is_same(pending_);
  if (same && tensor::version_of(pending_) == pending_version_) return Fate::kKept;
  pending_.reset();
  unreduced_.reset();
  // After a failure, an edit in place is zero_grad(set_to_none=false). Otherwise it could as well
  // be a clip, which we cannot apply to the pending part.
  return same && !failed_since_ ? Fate::kEdited : Fate::kCleared;
}

}  // namespace shardkit::fsdp
