#include "shardkit/fsdp/unsharded_param.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/fsdp/internal_scope.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {

UnshardedParam::~UnshardedParam() {
  // The program may still hold the tensor, and the memory that it was lent ends here.
  if (is_filled() && tensor::is_over(values_, gathered_)) tensor::release(values_, message_);
}

void UnshardedParam::make(at::Device device, bool subclass) {
  const at::ScalarType dtype = shard_.spec.compute_dtype;
  required_grad_ = shard_.tensor().requires_grad();
  if (values_.defined()) {
    tensor_.set_requires_grad(required_grad_);
    if (!subclass && values_.scalar_type() == dtype && order_ == shard_.order()) return;
    tensor::release(values_, message_);
  }
  state_ = State::kReleased;
  gathered_.clear();
  order_ = shard_.order();
  values_ = tensor::over(at::DataPtr(nullptr, device), shard_.spec.split.shape(), dtype);
  tensor_ = shard_.binding->make_unsharded(shard_.index, order_.from_memory(values_));
  local_ = shard_.binding->local_of(tensor_);
  tensor::release(values_, message_);
}

void UnshardedParam::rename() {
  message_ =
      concat("shardkit: ", shard_.full_name, " was used while it is not gathered. Call the unit ",
             "itself, not a module or method inside it. If the loss uses a tensor that the unit "
             "stores, return that tensor too, or set reshard_after_forward to false. If an "
             "optimizer holds it, build that after sharding, from the model's parameters()");
  if (values_.defined() && !is_filled()) tensor::release(values_, message_);
}

at::Tensor UnshardedParam::gathered() const {
  return tensor::over(at::DataPtr(gathered_.get(), values_.device()), values_.sizes(),
                      values_.scalar_type());
}

bool UnshardedParam::is_written() {
  if (state_ != State::kFilled || tensor::is_over(values_, gathered_)) {
    return state_ == State::kWritten;
  }
  // Many kernels ask for a writable pointer and only read.
  if (tensor::same_bits(values_, gathered())) {
    lend(gathered_);
    return false;
  }
  // Memory that is a transport's own changes when shards are published again.
  if (gathered_.get_context() == nullptr) gathered_ = tensor::take_memory(gathered().clone());
  state_ = State::kWritten;
  return true;
}

bool UnshardedParam::must_keep() {
  // To compare, the host would wait for the device. A small tensor can wait for the pass's end.
  const bool later = is_filled() && !values_.is_cpu() && !tensor::is_over(values_, gathered_) &&
                     values_.nbytes() <= tensor::kLargestPlainCopy;
  return later || is_written();
}

void UnshardedParam::leave_storage() {
  const at::Tensor old = values_;
  values_ = tensor::over(at::DataPtr(nullptr, old.device()), old.sizes(), old.scalar_type());
  tensor::release(values_, message_);
  local_.set_data(order_.from_memory(values_));
  if (!is_filled()) return;
  old.storage().mutable_data();  // It becomes a private copy, if it is none yet.
  tensor::lend(values_, gathered_);
}

void UnshardedParam::lend(const at::DataPtr& memory) {
  if (is_filled() && tensor::is_exported(values_)) leave_storage();
  tensor::lend(values_, memory);
}

void UnshardedParam::fill(at::DataPtr memory) {
  if (must_keep()) return;
  lend(memory);
  gathered_ = std::move(memory);
  state_ = State::kFilled;
}

void UnshardedParam::release() {
  if (!is_filled() || must_keep()) return;
  if (tensor::is_exported(values_)) leave_storage();
  tensor::release_again(values_);
  gathered_.clear();
  state_ = State::kReleased;
}

void UnshardedParam::sync_requires_grad() {
  if (!tensor_.defined()) return;
  const at::Tensor& sharded = shard_.tensor();
  // `linear.weight.requires_grad_(False)` reaches whichever the module shows.
  if (sharded.requires_grad() != required_grad_) {
    tensor_.set_requires_grad(required_grad_ = !required_grad_);
  } else if (tensor_.requires_grad() != required_grad_) {
    sharded.set_requires_grad(required_grad_ = !required_grad_);
  }
}

void UnshardedParam::sync_version() {
  const int64_t version = tensor::version_of(shard_.tensor());
  if (std::exchange(version_, version) != version) torch::autograd::impl::bump_version(tensor_);
}

bool UnshardedParam::take_assigned_data() {
  if (!tensor_.defined()) return true;
  if (tensor_.key_set().has(c10::DispatchKey::Python)) local_ = shard_.binding->local_of(tensor_);
  const at::IntArrayRef shape = shard_.split().shape();
  if (local_.is_alias_of(values_) && local_.sizes() == shape) return true;
  const InternalScope internal;
  const at::Tensor assigned = local_.variable_data();
  leave_storage();  // The program may have kept the earlier `data`, to put it back.
  if (assigned.sizes() != shape) return false;
  if (!is_filled()) {
    // With nothing gathered to compare with, every element must count as written.
    const at::Tensor other = order_.to_memory(assigned).to(values_.options());
    fill(tensor::take_memory(tensor::element_bytes(other).bitwise_not()));
  }
  values_.variable_data().copy_(order_.to_memory(assigned));
  state_ = State::kFilled;  // It may have undone a write.
  return true;
}

std::optional<Write> UnshardedParam::find_write() {
  return is_written() ? std::optional(Write::between(gathered(), values_)) : std::nullopt;
}

void UnshardedParam::reset_to_gathered(const std::optional<Write>& write) {
  if (!is_filled()) return;
  if (write) {
    const at::Tensor updated = gathered().clone();
    write->apply_to_unsharded(updated);
    at::DataPtr memory = tensor::take_memory(updated);
    lend(memory);
    gathered_ = std::move(memory);
  } else if (!tensor::is_over(values_, gathered_)) {
    lend(gathered_);
  }
  state_ = State::kFilled;
}

bool UnshardedParam::matches_shard(int part) const {
  at::Tensor shard = shard_.values().to(values_.device(), values_.scalar_type());
  if (shard_.spec.int8_weights) {
    shard = shard.clone(at::MemoryFormat::Contiguous);
    tensor::round_to_int8(shard);
  }
  return tensor::same_bits(shard_.spec.split.shard_of(gathered(), part), shard);
}

}  // namespace shardkit::fsdp
