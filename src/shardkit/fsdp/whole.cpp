#include "shardkit/fsdp/whole.h"

#include <ATen/ATen.h>

#include <utility>

#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {

Whole::~Whole() {
  // The program may still hold the tensor, and the memory that it was lent ends here.
  if (is_filled() && tensor::is_over(values_, gathered_)) tensor::release(values_, message_);
}

void Whole::make(const Shard& shard, at::ScalarType dtype, at::Device device) {
  if (values_.defined()) {
    if (values_.scalar_type() == dtype && order_ == shard.order()) return;
    tensor::release(values_, message_);
  }
  state_ = State::kReleased;
  gathered_.clear();
  order_ = shard.order();
  values_ =
      tensor::over(at::DataPtr(nullptr, device), order_.to_memory(shard.split()).shape(), dtype);
  tensor_ = shard.face().make_whole(order_.from_memory(values_));
  local_ = shard.face().local_of(tensor_);
  tensor::release(values_, message_);
}

void Whole::set_message(std::string message) {
  message_ = std::move(message);
  if (values_.defined() && !is_filled()) tensor::release(values_, message_);
}

at::Tensor Whole::gathered() const {
  return tensor::over(at::DataPtr(gathered_.get(), values_.device()), values_.sizes(),
                      values_.scalar_type());
}

bool Whole::is_written() {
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

bool Whole::must_keep() {
  // To compare, the host would wait for the device. A small tensor can wait for the pass's end.
  const bool later = is_filled() && !values_.is_cpu() && !tensor::is_over(values_, gathered_) &&
                     values_.nbytes() <= tensor::kLargestPlainCopy;
  return later || is_written();
}

void Whole::leave_storage() {
  const at::Tensor old = values_;
  values_ = tensor::over(at::DataPtr(nullptr, old.device()), old.sizes(), old.scalar_type());
  tensor::release(values_, message_);
  local_.set_data(order_.from_memory(values_));
  if (!is_filled()) return;
  old.storage().mutable_data();  // It becomes a private copy, if it is none yet.
  tensor::lend(values_, gathered_);
}

void Whole::lend(const at::DataPtr& memory) {
  if (is_filled() && tensor::is_exported(values_)) leave_storage();
  tensor::lend(values_, memory);
}

void Whole::fill(at::DataPtr memory) {
  if (must_keep()) return;
  lend(memory);
  gathered_ = std::move(memory);
  state_ = State::kFilled;
}

void Whole::release() {
  if (!is_filled() || must_keep()) return;
  if (tensor::is_exported(values_)) leave_storage();
  tensor::release_again(values_);
  gathered_.clear();
  state_ = State::kReleased;
}

bool Whole::follow_assignment(const Shard& shard) {
  if (tensor_.key_set().has(c10::DispatchKey::Python)) local_ = shard.face().local_of(tensor_);
  const at::IntArrayRef shape = shard.split().shape();
  if (local_.is_alias_of(values_) && local_.sizes() == shape) return true;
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

std::optional<Write> Whole::find_write() {
  return is_written() ? std::optional(Write::between(gathered(), values_)) : std::nullopt;
}

void Whole::settle(const std::optional<Write>& write) {
  if (!is_filled()) return;
  if (write) {
    const at::Tensor updated = gathered().clone();
    write->apply_to_whole(updated);
    at::DataPtr memory = tensor::take_memory(updated);
    lend(memory);
    gathered_ = std::move(memory);
  } else if (!tensor::is_over(values_, gathered_)) {
    lend(gathered_);
  }
  state_ = State::kFilled;
}

bool Whole::matches(const Shard& shard, const tensor::Split& split, int part) const {
  return tensor::same_bits(split.shard_of(gathered(), part),
                           shard.values().to(values_.scalar_type()));
}

}  // namespace shardkit::fsdp
