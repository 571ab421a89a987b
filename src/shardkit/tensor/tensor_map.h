#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

namespace shardkit::tensor {

/// Attaches a value to a tensor, by identity, without keeping the tensor alive. Thread-safe.
template <typename T>
class TensorMap {
 public:
  void set(const at::Tensor& tensor, T value) {
    const std::scoped_lock lock(mutex_);
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.key.expired(); });
      sweep_at_ = 2 * entries_.size() + 64;
    }
    entries_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                              Entry{WeakTensor(tensor.getIntrusivePtr()), std::move(value)});
  }

  std::optional<T> find(const at::Tensor& tensor) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(tensor.unsafeGetTensorImpl());
    if (found == entries_.end()) return std::nullopt;
    return found->second.value;
  }

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct Entry {
    WeakTensor key;  ///< Keeps the address from being given to another tensor.
    T value;
  };

  mutable std::mutex mutex_;
  std::unordered_map<const c10::TensorImpl*, Entry> entries_;
  size_t sweep_at_ = 0;
};

}  // namespace shardkit::tensor
