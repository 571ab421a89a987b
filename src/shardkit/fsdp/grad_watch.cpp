#include "shardkit/fsdp/grad_watch.h"

#include <ATen/ATen.h>

#include "shardkit/base/fail.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {
namespace {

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

GradWatch::GradWatch(const ShardedParam& shard)
    : shard_(shard), grad_(shard.tensor().grad()), local_(shard.binding->local_of(grad_)) {
  // Zeros that are scaled, as by clipping, must differ from zeros that are written, as by
  // zero_grad. So if the first element is zero it becomes -0, which a product keeps.
  if (local_.numel() > 0) first_element(local_).neg_().add_(0).neg_();
  watch_.watch(grad_, local_);
  if (shard.binding->announces_steps()) {
    watch_.watch_memory();
    return;
  }
  refusal_ = concat("shardkit: the gradient of ", shard.full_name,
                    " was read after a backward without sync, ",
                    "so most of it is still on the ranks. Turn sync on for the last backward "
                    "before you clip or step");
  tensor::forbid_reading(local_, refusal_);
}

GradWatch::~GradWatch() {
  if (!refusal_.empty()) tensor::allow_reading(local_);
}

GradStatus GradWatch::status() const {
  const at::Tensor grad = shard_.tensor().grad();
  if (!grad.defined()) return GradStatus::kCleared;
  const bool edited = !grad.is_same(grad_) || watch_.saw_edit();
  // On a device the host would wait to look, so it does only if there is cause.
  const bool touched = edited || watch_.saw_alias() || watch_.saw_write_access() ||
                       !tensor::EditWatch::can_watch_memory();
  if (!touched && !local_.is_cpu()) return GradStatus::kUnchanged;
  const at::Tensor local = shard_.binding->local_of(grad);
  if (local.numel() == 0) return edited ? GradStatus::kCleared : GradStatus::kUnchanged;

  if (!refusal_.empty()) tensor::allow_reading(local_);
  const bool cleared = has_no_bit_set(local);
  if (!refusal_.empty()) tensor::forbid_reading(local_, refusal_);
  if (cleared) return GradStatus::kCleared;
  return edited ? GradStatus::kEdited : GradStatus::kUnchanged;
}

}  // namespace shardkit::fsdp
