#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <utility>
#include <vector>

#include "shardkit/fsdp/module_binding.h"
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
/// becomes the unsharded parameter, and the registered entry the sharded one. While the unit runs
/// the entry is unsharded too, since containers such as ParameterList compute with their entries.
struct LibTorchParam {
  struct Entry {
    std::weak_ptr<torch::nn::Module> module;
    size_t index = 0;
  };

  LibTorchParam(at::Tensor original, const at::Tensor& rows) : unsharded(std::move(original)) {
    const tensor::DimOrder order(unsharded);
    sharded = order.from_memory(order.to_memory(rows).clone(at::MemoryFormat::Contiguous));
    sharded.set_requires_grad(unsharded.requires_grad());
    unsharded.mutable_grad().reset();
  }

  void add_entries(const std::vector<Entry>& added) {
    for (const Entry& entry : added) {
      std::erase_if(entries, [&](const Entry& known) {
        return known.index == entry.index && known.module.lock() == entry.module.lock();
      });
      entries.push_back(entry);
    }
    show(sharded);
  }

  void show(const at::Tensor& tensor) const {
    for (const Entry& entry : entries) {
      if (const auto module = entry.module.lock()) {
        ModuleAccess::parameters_of(*module)[entry.index].value() = tensor;
      }
    }
  }

  at::Tensor unsharded;
  at::Tensor sharded;
  std::vector<Entry> entries;
};

struct LibTorchBinding final : ModuleBinding {
  [[nodiscard]] const at::Tensor& sharded(size_t i) const override { return params[i]->sharded; }
  [[nodiscard]] at::Tensor pattern(size_t i) const override { return params[i]->unsharded; }
  [[nodiscard]] bool announces_steps() const override { return false; }

  void show(View view) override {
    for (const auto& p : params) p->show(view == View::kUnsharded ? p->unsharded : p->sharded);
  }

  at::Tensor make_unsharded(size_t i, const at::Tensor& blank) override {
    const at::Tensor& unsharded = params[i]->unsharded;
    unsharded.mutable_grad().reset();
    unsharded.set_data(blank);
    return unsharded;
  }

  std::vector<std::shared_ptr<LibTorchParam>> params;
};

}  // namespace shardkit::fsdp
