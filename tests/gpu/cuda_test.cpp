// The C++ front on GPUs, with one rank for each.
#include <ATen/DeviceAccelerator.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "shardkit/comm/accelerator_backend.h"
#include "shardkit/comm/environment.h"
#include "shardkit/shardkit.h"

namespace shardkit {
namespace {

TEST(Cuda, FollowsThePlainModel) {
  const Mesh mesh = Mesh::from_environment({.device = at::kCUDA});
  torch::manual_seed(0);
  torch::nn::Sequential plain;
  torch::nn::Sequential blocks;
  for (int i = 0; i < 8; ++i) {
    torch::nn::Linear layer(601, 601);
    plain->push_back(std::dynamic_pointer_cast<torch::nn::LinearImpl>(layer->clone(mesh.device())));
    blocks->push_back(fully_shard(layer, mesh));
  }
  auto model = fully_shard(blocks, mesh);
  torch::optim::SGD theirs(plain->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  optim::SGD ours(model.parameters(), {.lr = 0.05, .momentum = 0.9});

  for (int step = 0; step < 4; ++step) {
    const at::Tensor x = torch::randn({mesh.size(), 16, 601}).to(mesh.device());
    theirs.zero_grad();
    ours.zero_grad();
    (plain->forward(x) - 1).square().mean().backward();
    (model(x[mesh.rank()]) - 1).square().mean().backward();
    theirs.step();
    ours.step();
  }
  const auto shards = model.parameters();
  for (size_t i = 0; i < shards.size(); ++i) {
    EXPECT_TRUE(
        shards[i].allclose(plain->parameters()[i].chunk(mesh.size())[mesh.rank()], 1e-4, 1e-4));
  }
}

// A mesh of one rank makes no communicator, so on one GPU only this constructs NCCL.
TEST(Cuda, NcclRunsACollective) {
  const int index = comm::own_device_index(at::accelerator::deviceCount());
  const at::Device device(at::kCUDA, static_cast<at::DeviceIndex>(index));
  const auto nccl = comm::use_accelerator(device)(
      {.store = c10::make_intrusive<c10d::HashStore>(), .timeout = comm::default_timeout()});
  std::vector<at::Tensor> rows = {at::arange(5, device)};
  std::vector<at::Tensor> all = {at::zeros_like(rows[0])};
  nccl->allgather_into_tensor_coalesced(all, rows)->wait();
  EXPECT_TRUE(all[0].equal(rows[0]));
  nccl->shutdown();
}

}  // namespace
}  // namespace shardkit
