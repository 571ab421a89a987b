#include "shardkit/fsdp/shard.h"

#include <ATen/ATen.h>

#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {

bool Shard::holds(const at::Tensor& local) const {
  return held_.defined() && local.is_alias_of(held_) && local.dtype() == held_.dtype() &&
         local.storage_offset() == held_.storage_offset() && local.sizes() == held_.sizes() &&
         local.strides() == held_.strides();
}

void Shard::hold(bool pin) {
  const at::Tensor local = face_->local_of(leaf());
  if (local.is_inference()) local.set_data(local.clone());  // It could never be written again.
  if (pin && local.numel() > 0 && !local.is_pinned()) {
    // Under the same storage object, so that the program's views follow.
    const at::Tensor bytes = at::empty({0}, at::kByte).set_(local.storage());
    tensor::refill(local, tensor::take_memory(bytes.pin_memory()));
  }
  held_ = tensor::reinterpret(local, local.scalar_type(), local.sizes(), local.strides(), 0);
  values_ = order_.to_memory(held_);
}

at::Tensor Shard::like_leaf(const at::Tensor& gradient) const {
  const at::Tensor local = order_.from_memory(gradient);
  // Fused optimizers walk the memory of a parameter and of its gradient in step.
  return face_->like_leaf(values_.is_contiguous() ? local : at::empty_like(held_).copy_(local));
}

void Shard::watch(const at::Tensor& leaf, const at::Tensor& local) {
  watch_.watch(leaf, local);
  stepped_ = unpublished_ = false;
}

bool Shard::may_be_edited_unseen() const {
  const size_t known = order_.is_row_major() ? 3 : 4;  // The leaf's, the watch's and ours.
  return !tensor::EditWatch::can_watch_memory() || held_.storage().use_count() > known;
}

}  // namespace shardkit::fsdp
