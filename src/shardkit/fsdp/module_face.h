#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <utility>
#include <vector>

#include "shardkit/base/fail.h"
#include "shardkit/fsdp/face.h"
#include "shardkit/tensor/dim_order.h"

namespace shardkit::fsdp {

/// Reaches the protected members of any module.
struct ModuleAccess : torch::nn::Module {
  static torch::OrderedDict<std::string, at::Tensor>& parameters_of(Module& module) {
    return module.*&ModuleAccess::parameters_;
  }
  static auto has_default_args() { return &ModuleAccess::_forward_has_default_args; }
  static auto num_required_args() { return &ModuleAccess::_forward_num_required_args; }
  static auto populate_default_args() { return &ModuleAccess::_forward_populate_default_args; }
};

/// A parameter of LibTorch modules. The original tensor, which members such as `weight` refer to,
/// becomes the whole, and the registered entry becomes the shard. While the unit runs the entry is
/// the whole too, since containers such as ParameterList compute with their entries.
class ModuleFace final : public Face {
 public:
  struct Slot {
    std::weak_ptr<torch::nn::Module> module;
    size_t index = 0;
  };

  ModuleFace(at::Tensor original, const at::Tensor& rows) : whole_(std::move(original)) {
    const tensor::DimOrder order(whole_);
    shard_ = order.from_memory(order.to_memory(rows).clone(at::MemoryFormat::Contiguous));
    shard_.set_requires_grad(whole_.requires_grad());
    whole_.mutable_grad().reset();
  }

  void add_slots(const std::vector<Slot>& slots) {
    for (const Slot& slot : slots) {
      std::erase_if(slots_, [&](const Slot& known) {
        return known.index == slot.index && known.module.lock() == slot.module.lock();
      });
      slots_.push_back(slot);
    }
    show(View::kLeaves);
  }

  /// Shows zeros of the whole's shape, which take no memory.
  void show_stand_in(bool shown) {
    put(shown ? at::zeros({}, shard_.options()).expand(whole_.sizes()) : shard_);
  }

  [[nodiscard]] at::Tensor leaf() const override { return shard_; }
  [[nodiscard]] at::Tensor pattern() const override { return whole_; }
  [[nodiscard]] at::Tensor local_of(const at::Tensor& tensor) const override { return tensor; }
  [[nodiscard]] at::Tensor like_leaf(const at::Tensor& local) const override { return local; }
  [[nodiscard]] at::Tensor plain_gradient(const at::Tensor& gradient) const override {
    return gradient;
  }

  at::Tensor make_whole(const at::Tensor& blank) override {
    whole_.mutable_grad().reset();
    whole_.set_data(blank);
    return whole_;
  }

  void show(View view) override { put(view == View::kWholes ? whole_ : shard_); }
  [[nodiscard]] bool checks_steps() const override { return false; }

 private:
  void put(const at::Tensor& tensor) {
    for (const Slot& slot : slots_) {
      if (const auto module = slot.module.lock()) {
        ModuleAccess::parameters_of(*module)[slot.index].value() = tensor;
      }
    }
  }

  at::Tensor whole_;
  at::Tensor shard_;
  std::vector<Slot> slots_;
};

}  // namespace shardkit::fsdp
