#include "shardkit/fsdp/full_tensors.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/tensor/memory.h"

namespace shardkit::fsdp {
namespace {

using Hooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;

class HooksOnFullGradient final : public torch::autograd::FunctionPreHook {
 public:
  HooksOnFullGradient(Hooks hooks, tensor::Split split, const Mesh& mesh)
      : hooks_(std::move(hooks)), split_(std::move(split)), mesh_(mesh.state()) {}

  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
    const auto mesh = mesh_.lock();
    if (!mesh) fail("backward: the mesh of a sharded parameter no longer exists");
    const at::Tensor& mine = gradients[0];
    const auto shards = mesh->channel->all_gather("a gradient hook", tensor::to_bytes(mine));
    std::vector<at::Tensor> full = {at::empty(split_.shape(), mine.options())};
    for (int part = 0; part < split_.parts(); ++part) {
      const at::Tensor rows = split_.shard_of(full[0], part);
      rows.copy_(tensor::from_bytes(shards[part], mine.scalar_type()).view(rows.sizes()));
    }
    for (const auto& hook : hooks_) full = (*hook)(full);
    return {at::empty_like(mine).copy_(split_.shard_of(full[0], mesh->position.shard()))};
  }

 private:
  Hooks hooks_;
  tensor::Split split_;
  std::weak_ptr<comm::MeshState> mesh_;
};

}  // namespace

void copy_from_first_rank(Channel& channel, const at::Tensor& tensor) {
  const std::string first = channel.broadcast("fully_shard", tensor::to_bytes(tensor));
  tensor.variable_data().copy_(
      tensor::from_bytes(first, tensor.scalar_type()).view(tensor.sizes()));
}

void move_gradient_hooks(const at::Tensor& original, const at::Tensor& shard,
                         const tensor::Split& split, const Mesh& mesh) {
  namespace autograd = torch::autograd::impl;
  if (!original.requires_grad() || autograd::hooks(original).empty()) return;
  autograd::add_hook(shard, std::make_unique<HooksOnFullGradient>(
                                std::exchange(autograd::hooks(original), {}), split, mesh));
}

}  // namespace shardkit::fsdp
