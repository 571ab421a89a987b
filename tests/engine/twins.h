#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <functional>
#include <memory>
#include <optional>
#include <unordered_set>

#include "shardkit/base/fail.h"
#include "shardkit/comm/placement.h"
#include "shardkit/shardkit.h"
#include "world.h"

namespace shardkit::testing {

/// Makes a block a unit, or for the plain model leaves it as it is.
struct Sharder {
  std::optional<Mesh> mesh;
  ShardOptions options;

  template <typename Impl>
  torch::nn::AnyModule operator()(const torch::nn::ModuleHolder<Impl>& module) const {
    return mesh ? torch::nn::AnyModule(fully_shard(module, *mesh, options))
                : torch::nn::AnyModule(module);
  }
};

/// Seven features, so that no number of ranks divides the rows.
constexpr int64_t kWidth = 7;

struct BlockImpl : torch::nn::Cloneable<BlockImpl> {
  BlockImpl() { BlockImpl::reset(); }

  void reset() override {
    up = register_module("up", torch::nn::Linear(kWidth, 13));
    down = register_module("down", torch::nn::Linear(13, kWidth));
    gate = register_parameter("gate", torch::rand({}) + 0.5);
    one_row = register_parameter("one_row", torch::rand({1, kWidth}));
  }

  at::Tensor forward(const at::Tensor& x) { return x + gate * down(torch::tanh(up(x))) * one_row; }

  torch::nn::Linear up = nullptr;
  torch::nn::Linear down = nullptr;
  at::Tensor gate;
  at::Tensor one_row;
};
TORCH_MODULE(Block);

/// Three blocks and a head. A test may say how they are called.
struct NetImpl : torch::nn::Module {
  using Route = std::function<at::Tensor(NetImpl&, at::Tensor, int rank, int step)>;

  explicit NetImpl(const Sharder& shard) {
    for (int i = 0; i < 3; ++i) {
      raw.emplace_back();
      blocks.push_back(shard(raw.back()));
      register_module("block" + std::to_string(i), blocks.back().ptr());
    }
    head = register_module("head", torch::nn::Linear(kWidth, 2));
  }

  at::Tensor forward(at::Tensor x, int rank, int step) {
    if (route) return head(route(*this, x, rank, step));
    for (auto& block : blocks) x = block.forward(x);
    return head(x);
  }

  std::vector<Block> raw;
  std::vector<torch::nn::AnyModule> blocks;
  torch::nn::Linear head = nullptr;
  Route route;
};

inline at::Tensor batch(int rank, int step) {
  auto generator = at::detail::createCPUGenerator(1000 * step + rank);
  return at::randn({3 + rank, kWidth}, generator);
}

inline at::Tensor loss_of(const at::Tensor& output) {
  return (output.to(at::kFloat) - 1).square().mean();
}

/// The part of `whole` that `shard` is.
inline at::Tensor part_like(const at::Tensor& shard, at::Tensor whole) {
  const auto placement = comm::placement_of(shard);
  for (int64_t d = 0; placement && d < whole.dim(); ++d) {
    whole = whole.narrow(d, placement->box.offsets[d], placement->box.sizes[d]);
  }
  return whole;
}

inline std::vector<at::Tensor> distinct(std::vector<at::Tensor> tensors) {
  std::unordered_set<const void*> seen;
  std::erase_if(tensors,
                [&](const at::Tensor& t) { return !seen.insert(t.unsafeGetTensorImpl()).second; });
  return tensors;
}

/// A sharded model, and the plain one that a single process trains on all ranks' batches.
template <typename Impl = NetImpl>
struct Twins {
  explicit Twins(
      const ShardOptions& options = {}, const Mesh& mesh = world(),
      const std::function<void(Impl&)>& prepare = [](Impl&) {}) {
    const auto make = [&](const Sharder& sharder) {
      torch::manual_seed(0);
      auto model = std::make_shared<Impl>(sharder);
      prepare(*model);
      return model;
    };
    plain = make({});
    sharded = fully_shard(make({mesh, options}), mesh, options);
  }

  void backward(int step) {
    for (int rank = 0; rank < world().size(); ++rank) {
      (loss_of(plain->forward(batch(rank, step), rank, step)) / world().size()).backward();
    }
    sharded_loss(step).backward();
  }

  at::Tensor sharded_loss(int step) {
    return loss_of(sharded(batch(world().rank(), step).to(device), world().rank(), step));
  }

  /// With weight decay and momentum, so that a zero where no gradient belongs would show.
  void train(int steps = 4, const std::function<void(int)>& run = {}) {
    torch::optim::SGD theirs(distinct(plain->parameters()),
                             torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1));
    optim::SGD ours(sharded.parameters(), {.lr = 0.05, .momentum = 0.9, .weight_decay = 0.1});
    train_with(theirs, ours, steps, run);
  }

  void train_with(torch::optim::Optimizer& theirs, torch::optim::Optimizer& ours, int steps = 4,
                  const std::function<void(int)>& run = {}) {
    for (int step = 0; step < steps; ++step) {
      theirs.zero_grad();
      ours.zero_grad();
      run ? run(step) : backward(step);
      theirs.step();
      ours.step();
    }
    expect_same();
  }

  void expect_same() const {
    const auto shards = sharded->named_parameters();
    ASSERT_EQ(shards.keys(), plain->named_parameters().keys());
    for (const auto& entry : plain->named_parameters()) {
      const at::Tensor& shard = shards[entry.key()];
      const auto expect_close = [&](const at::Tensor& local, const at::Tensor& whole) {
        const at::Tensor ours = local.cpu();
        const at::Tensor theirs = part_like(shard, whole);
        ASSERT_EQ(ours.sizes(), theirs.sizes()) << entry.key();
        ASSERT_EQ(ours.scalar_type(), theirs.scalar_type()) << entry.key();
        EXPECT_TRUE(at::allclose(ours, theirs, tolerance, tolerance))
            << entry.key() << " is off by " << (ours - theirs).abs().max().item<double>();
      };
      expect_close(shard, entry.value());
      EXPECT_EQ(shard.grad().defined(), entry->grad().defined()) << entry.key();
      if (shard.grad().defined() && entry->grad().defined())
        expect_close(shard.grad(), entry->grad());
    }
  }

  std::shared_ptr<Impl> plain;
  Sharded<Impl> sharded = nullptr;
  double tolerance = 2e-5;
  at::Device device = at::kCPU;  ///< The sharded model's.
};

inline Twins<> routed(const NetImpl::Route& route, const ShardOptions& options = {}) {
  return Twins<>(options, world(), [&](NetImpl& net) { net.route = route; });
}

/// The message of what `action` throws.
inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace shardkit::testing
