// Programs that write to weights, change their model, or stop short of a sync.
#include "twins.h"

namespace shardkit::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Shards, AViewFromBeforeTheFirstForwardFollowsTraining) {
  Twins<> twins;
  const at::Tensor shard = twins.sharded.parameters()[0];
  const void* address = shard.const_data_ptr();
  const at::Tensor view = shard.detach();
  twins.train();
  EXPECT_EQ(shard.const_data_ptr(), address);
  EXPECT_TRUE(view.equal(shard));
}

TEST(Shards, AWeightKeepsItsMemoryFormat) {
  const auto make = [] {
    torch::manual_seed(0);
    torch::nn::Conv2d layer(3, 5, 2);
    layer->weight.set_data(layer->weight.detach().contiguous(at::MemoryFormat::ChannelsLast));
    return layer;
  };
  auto plain = make();
  auto sharded = fully_shard(make(), world());
  const at::Tensor x = torch::rand({2, 3, 4, 4});
  const at::Tensor theirs = plain(x);
  const at::Tensor ours = sharded(x);
  EXPECT_EQ(ours.strides(), theirs.strides());
  theirs.square().sum().backward();
  ours.square().sum().backward();
  const at::Tensor shard = sharded.parameters()[0];
  EXPECT_TRUE(shard.grad().allclose(part_like(shard, plain->weight.grad()), 1e-4, 1e-4));
}

TEST(Shards, ThoseThatDrewTheSameNumbersAreRefused) {
  if (world().shards() == 1) GTEST_SKIP();
  auto model = fully_shard(torch::nn::Linear(kWidth, 21), world());
  torch::manual_seed(1);
  model.parameters()[0].detach().uniform_();
  EXPECT_THAT(error_of([&] { model(batch(0, 0)); }), HasSubstr("same random numbers"));
}

struct MaskedImpl : torch::nn::Module {
  explicit MaskedImpl(const Sharder& /*shard*/) {}
  at::Tensor forward(const at::Tensor& x, int /*rank*/, int /*step*/) {
    second->weight.data().tril_();
    return second(first(x));
  }
  torch::nn::Linear first = register_module("first", torch::nn::Linear(kWidth, kWidth));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(kWidth, kWidth));
};

TEST(Writes, OneInsideForwardReachesTheShardAndBackward) {
  for (const bool reshard : {true, false}) {
    Twins<MaskedImpl>({.reshard_after_forward = reshard}).train();
  }
}

TEST(Writes, RanksThatDisagreeAreRefused) {
  if (world().size() == 1) GTEST_SKIP();
  Twins<> twins = routed([](NetImpl& net, at::Tensor x, int rank, int step) {
    if (step == 9) net.head->bias.data().fill_(rank);
    return x;
  });
  EXPECT_THAT(error_of([&] { twins.sharded_loss(9); }),
              AllOf(HasSubstr("different values"), HasSubstr("head.bias")));
  twins.train();
}

TEST(Writes, ATeacherIsUpdatedInsideForward) {
  Twins<> twins = routed([](NetImpl& net, const at::Tensor& x, int /*rank*/, int step) {
    const auto students = net.blocks[0].ptr()->parameters();
    const auto teachers = net.blocks[1].ptr()->parameters();
    for (size_t i = 0; step > 0 && i < teachers.size(); ++i) {
      teachers[i].data().lerp_(students[i].data(), 0.5);
    }
    return net.blocks[0].forward(x) - net.blocks[1].forward(x);
  });
  const at::Tensor x = batch(0, 0);
  for (const int step : {0, 0, 1, 2, 0, 3}) {
    EXPECT_TRUE(twins.sharded(x, 0, step).allclose(twins.plain->forward(x, 0, step), 1e-4, 1e-5));
  }
  twins.expect_same();
}

TEST(Changes, AHeadIsReplacedAndAParameterAdded) {
  Twins<> twins;
  twins.train(2);
  for (NetImpl* net : {twins.plain.get(), &twins.sharded->module()}) {
    torch::manual_seed(net == twins.plain.get() ? 0 : world().rank());
    net->head = net->replace_module("head", torch::nn::Linear(kWidth, 3));
    const at::Tensor scale = net->register_parameter("scale", torch::rand({kWidth}));
    net->route = [scale](NetImpl& self, const at::Tensor& x, int, int) {
      return self.blocks[0].forward(x * scale);
    };
  }
  twins.train();
}

TEST(Changes, RegisteringOnTheHolderIsRefused) {
  Twins<> twins;
  twins.sharded->register_parameter("stray", torch::ones({2}));
  EXPECT_THAT(error_of([&] { twins.sharded_loss(0); }), HasSubstr("register it on its module()"));
}

TEST(Changes, AGradientHookFromBeforeShardingSeesTheWholeGradient) {
  Twins<> twins({}, world(), [](NetImpl& net) {
    net.head->weight.register_hook([](const at::Tensor& grad) { return grad / grad.norm(); });
  });
  twins.train(3, [&](int step) {
    at::Tensor total = at::zeros({});
    for (int rank = 0; rank < world().size(); ++rank) {
      total = total + loss_of(twins.plain->forward(batch(rank, step), rank, step));
    }
    (total / world().size()).backward();
    twins.sharded_loss(step).backward();
  });
}

TEST(Steps, AnOptimizerThatHoldsTheModulesMembersIsRefused) {
  torch::nn::Linear layer(kWidth, 3);
  torch::optim::SGD optimizer(layer->parameters(), 0.1);
  auto model = fully_shard(layer, world());
  loss_of(model(batch(0, 0))).backward();
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("after sharding, from the"));
}

TEST(Steps, NoneIsTakenOnAGradientThatWasNotSynced) {
  Twins<> twins;
  // Every rank has some of this one.
  const at::Tensor shard = twins.sharded->named_parameters()["block0.gate"];
  torch::optim::SGD stock({shard}, 0.1);
  optim::AdamW fused({shard}, {.lr = 0.1});
  for (const bool set_to_none : {true, false}) {
    twins.sharded->set_requires_gradient_sync(false);
    twins.backward(9);
    twins.sharded->set_requires_gradient_sync(true);
    EXPECT_THAT(error_of([&] { stock.step(); }), HasSubstr("backward without sync"));
    EXPECT_THAT(error_of([&] { fused.step(); }), HasSubstr("backward without sync"));
    EXPECT_THAT(error_of([&] { optim::clip_grad_norm_({shard}, 1); }), HasSubstr("without sync"));
    twins.plain->zero_grad(set_to_none);
    twins.sharded->zero_grad(set_to_none);
    twins.backward(0);
    twins.expect_same();
  }
}

TEST(Steps, KeptWeightsFollowLibTorchsOptimizer) {
  Twins<> twins({.reshard_after_forward = false});
  twins.sharded->set_reshard_after_backward(false);
  torch::optim::SGD theirs(twins.plain->parameters(), 0.05);
  torch::optim::SGD ours(twins.sharded.parameters(), 0.05);
  twins.train_with(theirs, ours);
}

TEST(Steps, ClippingCountsParametersOnDifferentMeshes) {
  Twins<> first;
  Twins<> second({}, Mesh::from_environment({.shards = 1}));
  std::vector<at::Tensor> theirs;
  std::vector<at::Tensor> ours;
  for (Twins<>* twins : {&first, &second}) {
    twins->backward(0);
    std::ranges::copy(twins->plain->parameters(), std::back_inserter(theirs));
    std::ranges::copy(twins->sharded.parameters(), std::back_inserter(ours));
  }
  EXPECT_NEAR(optim::clip_grad_norm_(ours, 0.1).item<double>(),
              torch::nn::utils::clip_grad_norm_(theirs, 0.1), 1e-4);
  first.expect_same();
  second.expect_same();
}

}  // namespace
}  // namespace shardkit::testing
