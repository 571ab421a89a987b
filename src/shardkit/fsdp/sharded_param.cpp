#include "shardkit/fsdp/sharded_param.h"

#include <ATen/ATen.h>

#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {

bool ShardedParam::has_same_memory() const {
  const at::Tensor& now = local();
  return alias_.defined() && now.is_alias_of(alias_) && now.dtype() == alias_.dtype() &&
         now.storage_offset() == alias_.storage_offset() && now.sizes() == alias_.sizes() &&
         now.strides() == alias_.strides();
}

void ShardedParam::take_memory(bool pin) {
  const at::Tensor& now = local();
  if (now.is_inference()) now.set_data(now.clone());  // It could never be written again.
  if (pin && now.numel() > 0 && !now.is_pinned()) {
    // Under the same storage object, so that the program's views follow.
    const at::Tensor bytes = at::empty({0}, at::kByte).set_(now.storage());
    tensor::refill(now, tensor::take_memory(bytes.pin_memory()));
  }
  alias_ = tensor::reinterpret(now, now.scalar_type(), now.sizes(), now.strides(), 0);
  values_ = order_.to_memory(alias_);
}

at::Tensor ShardedParam::make_grad(const at::Tensor& gradient, bool reused) const {
  const at::Tensor rows = order_.from_memory(gradient);
  // Fused optimizers walk the memory of a parameter and of its gradient in step.
  return binding->wrap_gradient(
      index, values_.is_contiguous() ? rows : at::empty_like(alias_).copy_(rows), reused);
}

void ShardedParam::watch() {
  watch_.watch(tensor(), local());
  stepped_ = unpublished_ = false;
}

bool ShardedParam::may_be_edited_unseen(at::Device compute) const {
  const size_t known = order_.is_row_major() ? 3 : 4;  // The parameter's, the watch's and ours.
  const bool has_alias = alias_.storage().use_count() > known;
  const bool is_watched = tensor::EditWatch::can_watch_memory();
  // On a device the host would wait to compare, so it takes both causes.
  return compute.is_cpu() ? has_alias || !is_watched : has_alias && !is_watched;
}

}  // namespace shardkit::fsdp
