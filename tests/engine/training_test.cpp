// The features of fully_shard, against one process that trains the plain model.
#include "twins.h"

namespace shardkit::testing {
namespace {

using ::testing::HasSubstr;

TEST(Training, MatchesOneProcess) {
  for (const bool reshard : {true, false}) {
    for (const int prefetch : {0, 1, 3}) {
      Twins<>({.reshard_after_forward = reshard, .prefetch = prefetch}).train();
    }
  }
}

TEST(Training, OnEveryHybridMesh) {
  for (int replicas = 2; replicas <= world().size(); ++replicas) {
    if (world().size() % replicas != 0) continue;
    const Mesh mesh = Mesh::from_environment({.replicas = replicas});
    EXPECT_EQ(mesh.shards(), world().size() / replicas);
    Twins<>({}, mesh).train();
  }
}

struct WideImpl : torch::nn::Module {
  explicit WideImpl(const Sharder& shard)
      : in(shard(torch::nn::Linear(kWidth, 3501))), middle(shard(torch::nn::Linear(3501, 3003))) {
    register_module("in", in.ptr());
    register_module("middle", middle.ptr());
  }
  at::Tensor forward(const at::Tensor& x, int /*rank*/, int /*step*/) {
    return middle.forward(torch::tanh(in.forward(x)));
  }
  torch::nn::AnyModule in;
  torch::nn::AnyModule middle;
};

TEST(Training, AUnitLargerThanTheRing) {
  Twins<WideImpl>().train(2);
}

TEST(Training, MixedPrecisionComputesLowAndKeepsHigh) {
  Twins<> twins({.mixed_precision = {at::kBFloat16, at::kFloat, at::kDouble}});
  twins.sharded->module().route = [](NetImpl& net, at::Tensor x, int, int) {
    EXPECT_EQ(x.scalar_type(), at::kBFloat16);
    EXPECT_EQ(net.head->weight.scalar_type(), at::kBFloat16);
    for (auto& block : net.blocks) x = block.forward(x);
    EXPECT_EQ(x.scalar_type(), at::kDouble);
    return x.to(at::kBFloat16);
  };
  // The truth: each rank's gradient from a bfloat16 copy, and their mean in float32.
  twins.train(3, [&](int step) {
    for (int rank = 0; rank < world().size(); ++rank) {
      NetImpl low({});
      low.to(at::kBFloat16);
      const auto highs = twins.plain->parameters();
      for (size_t i = 0; i < highs.size(); ++i)
        low.parameters()[i].detach().copy_(highs[i].detach());
      loss_of(low.forward(batch(rank, step).to(at::kBFloat16), rank, step)).backward();
      for (size_t i = 0; i < highs.size(); ++i) {
        const at::Tensor share = low.parameters()[i].grad().to(at::kFloat) / world().size();
        highs[i].mutable_grad() = rank == 0 ? share : highs[i].grad() + share;
      }
    }
    twins.sharded_loss(step).backward();
  });
}

TEST(Training, ReducesInBFloat16) {
  Twins<> twins({.mixed_precision = {.reduce_dtype = at::kBFloat16}});
  twins.tolerance = 3e-2;
  twins.train(2);
  const at::Tensor grad = twins.sharded->named_parameters()["block0.up.weight"].grad();
  EXPECT_TRUE(grad.equal(grad.to(at::kBFloat16).to(at::kFloat)));
}

TEST(Training, AccumulatesWithAndWithoutSync) {
  for (const bool sync : {true, false}) {
    // Block 1 is first used in the last microbatch, and block 2 only before it.
    Twins<> twins = routed([](NetImpl& net, const at::Tensor& x, int, int step) {
      return net.blocks[step % 3 == 2 ? 1 : 2].forward(net.blocks[0].forward(x));
    });
    twins.train(3, [&](int step) {
      for (int micro = 0; micro < 3; ++micro) {
        twins.sharded->set_requires_gradient_sync(sync || micro == 2);
        twins.sharded->set_reshard_after_backward(micro == 2);
        twins.backward(3 * step + micro);
      }
    });
  }
}

TEST(Training, AccumulatesInTheReduceDtype) {
  auto model = fully_shard(torch::nn::Linear(1, 3), world(),
                           {.mixed_precision = {at::kBFloat16, at::kFloat}});
  for (const double value : {1024, 1, 1, 0}) {  // bfloat16 would lose the ones.
    model->set_requires_gradient_sync(value == 0);
    model(at::full({1}, value)).sum().backward();
  }
  EXPECT_TRUE(model.parameters()[0].grad().allclose(at::full({1}, 1026.0), 1e-6));
}

TEST(Training, ZeroGradClearsWhatWasNotSynced) {
  Twins<> twins;
  twins.sharded->set_requires_gradient_sync(false);
  twins.backward(9);
  twins.sharded->set_requires_gradient_sync(true);
  twins.train();
}

TEST(Training, WeightsKeptAfterBackwardFollowTheOptimizer) {
  Twins<> twins({.reshard_after_forward = false});
  twins.sharded->set_reshard_after_backward(false);
  twins.train();
}

TEST(Training, FrozenParametersAndLaterChanges) {
  Twins<> twins;
  const auto set_trainable = [&](const std::string& prefix, bool trainable) {
    for (const auto& parameters :
         {twins.plain->named_parameters(), twins.sharded->named_parameters()}) {
      for (const auto& entry : parameters) {
        if (entry.key().starts_with(prefix)) entry->set_requires_grad(trainable);
      }
    }
  };
  set_trainable("block1", false);
  set_trainable("block2.up", false);
  twins.train();
  set_trainable("block1", true);
  twins.plain->head->weight.requires_grad_(false);
  twins.sharded->module().head->weight.requires_grad_(false);
  twins.train();
}

TEST(Training, FitsInSequentialAndModuleList) {
  struct StackImpl : torch::nn::Module {
    explicit StackImpl(const Sharder& shard) {
      layers->push_back(shard(torch::nn::Linear(kWidth, kWidth)));
      layers->push_back(torch::nn::Tanh());
      if (shard.mesh) {
        layers->push_back(fully_shard(torch::nn::Sequential(Block(), Block()), *shard.mesh));
        list->push_back(fully_shard(Block(), *shard.mesh));
      } else {
        inner = torch::nn::Sequential(Block(), Block());
        list->push_back(Block());
      }
      register_module("layers", layers);
      if (inner) layers->register_module("2", inner);
      register_module("list", list);
    }
    at::Tensor forward(at::Tensor x, int /*rank*/, int /*step*/) {
      x = layers->forward(x);
      if (inner) return list[0]->as<Block>()->forward(inner->forward(x));
      return list[0]->as<Sharded<Block>>()->forward(x);
    }
    torch::nn::Sequential layers;
    torch::nn::Sequential inner = nullptr;
    torch::nn::ModuleList list;
  };
  Twins<StackImpl>().train();
}

TEST(Training, KeepsDefaultArgumentsAndTupleOutputs) {
  torch::manual_seed(0);
  torch::nn::LSTM plain(kWidth, 5);
  torch::manual_seed(0);
  auto sharded = fully_shard(torch::nn::LSTM(kWidth, 5), world(), {.reshard_after_forward = true});
  const at::Tensor input = batch(0, 0).unsqueeze(1);
  std::get<0>(std::get<1>(plain(input))).sum().backward();
  std::get<0>(std::get<1>(sharded(input))).sum().backward();
  const at::Tensor shard = sharded.parameters()[0];
  EXPECT_TRUE(
      at::allclose(shard.grad(), part_like(shard, plain->parameters()[0].grad()), 1e-5, 1e-6));
}

TEST(Meshes, SumMeanAndMaxOfValuesLargerThanOneMessage) {
  const at::Tensor mine = torch::arange(50'000, at::kDouble) * (world().rank() + 1);
  const int n = world().size();
  EXPECT_TRUE(world().sum(mine).equal(torch::arange(50'000, at::kDouble) * (n * (n + 1) / 2.0)));
  EXPECT_TRUE(world().max(mine).equal(torch::arange(50'000, at::kDouble) * n));
  EXPECT_EQ(world().mean(torch::tensor(1.0 * world().rank())).item<double>(), (n - 1) / 2.0);
  const std::string wish = std::getenv("SHARDKIT_TRANSPORT");
  EXPECT_EQ(world().transport(),
            wish == "auto" ? "shm+c10d" : wish);  // Only tests/hosts says auto.
}

}  // namespace
}  // namespace shardkit::testing
