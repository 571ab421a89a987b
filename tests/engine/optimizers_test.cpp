// Optimizers and clipping on shards, against LibTorch's on the plain model.
#include "twins.h"

namespace shardkit::testing {
namespace {

using ::testing::HasSubstr;

TEST(Optimizers, FusedOnesMatchLibTorchs) {
  for (const bool amsgrad : {false, true}) {
    Twins<> twins;
    twins.tolerance = 1e-4;
    torch::optim::AdamW theirs(twins.plain->parameters(),
                               torch::optim::AdamWOptions(0.01).amsgrad(amsgrad));
    optim::AdamW ours(twins.sharded.parameters(), {.lr = 0.01, .amsgrad = amsgrad});
    twins.train_with(theirs, ours);
    torch::optim::Adam their_adam(twins.plain->parameters(),
                                  torch::optim::AdamOptions(0.01).weight_decay(0.1));
    optim::Adam our_adam(twins.sharded.parameters(), {.lr = 0.01, .weight_decay = 0.1});
    twins.train_with(their_adam, our_adam);
  }
}

TEST(Optimizers, GroupsHaveTheirOwnOptionsAndFollowAScheduler) {
  Twins<> twins;
  twins.tolerance = 1e-4;
  const auto cut = [](const std::vector<at::Tensor>& all, bool first) {
    return first ? std::vector(all.begin(), all.begin() + 5)
                 : std::vector(all.begin() + 5, all.end());
  };
  torch::optim::AdamW theirs(
      {torch::optim::OptimizerParamGroup(cut(twins.plain->parameters(), true)),
       torch::optim::OptimizerParamGroup(cut(twins.plain->parameters(), false))});
  static_cast<torch::optim::AdamWOptions&>(theirs.param_groups()[0].options())
      .lr(0.02)
      .weight_decay(0.5);
  optim::AdamW ours({{cut(twins.sharded.parameters(), true), {.lr = 0.02, .weight_decay = 0.5}},
                     {cut(twins.sharded.parameters(), false), {}}});
  torch::optim::StepLR their_schedule(theirs, 1, 0.5);
  torch::optim::StepLR our_schedule(ours, 1, 0.5);
  twins.train_with(theirs, ours, 4, [&](int step) {
    their_schedule.step();
    our_schedule.step();
    twins.backward(step);
  });
}

TEST(Optimizers, LibTorchsOwnWorkOnShards) {
  Twins<> twins;
  twins.tolerance = 1e-4;
  torch::optim::RMSprop theirs(twins.plain->parameters(), 1e-3);
  torch::optim::RMSprop ours(twins.sharded.parameters(), 1e-3);
  twins.train_with(theirs, ours);
}

TEST(Clipping, GivesTheSingleProcessNorm) {
  const int replicas = world().size() == 4 ? 2 : 1;
  const Mesh mesh = Mesh::from_environment({.replicas = replicas});
  for (const double order : {2.0, 1.0, static_cast<double>(INFINITY)}) {
    Twins<> twins({}, mesh);
    twins.train(2, [&](int step) {
      twins.backward(step);
      auto theirs = twins.plain->parameters();
      std::vector<at::Tensor> ours = twins.sharded.parameters();
      for (auto* list : {&theirs, &ours}) {
        list->push_back(torch::zeros({3}, torch::requires_grad()));
        list->back().mutable_grad() = torch::full({3}, 0.25);
      }
      const double expected = torch::nn::utils::clip_grad_norm_(theirs, 0.1, order);
      EXPECT_NEAR(optim::clip_grad_norm_(ours, 0.1, {order}).item<double>(), expected,
                  1e-5 * expected);
      EXPECT_TRUE(at::allclose(ours.back().grad(), theirs.back().grad()));
    });
  }
}

TEST(Clipping, ANanOnOneRankReachesAll) {
  Twins<> twins;
  twins.backward(0);
  if (world().rank() == 1 % world().size()) {
    twins.sharded->named_parameters()["block0.up.weight"].grad().fill_(NAN);
  }
  EXPECT_THAT(
      error_of([&] { optim::clip_grad_norm_(twins.sharded.parameters(), 1, {INFINITY, true}); }),
      HasSubstr("nan"));
}

TEST(Clipping, LibTorchsOnAShardedModelsParametersTakesAllRanks) {
  Twins<> twins;
  twins.train(2, [&](int step) {
    twins.backward(step);
    const double expected = torch::nn::utils::clip_grad_norm_(twins.plain->parameters(), 0.1);
    EXPECT_NEAR(torch::nn::utils::clip_grad_norm_(twins.sharded->parameters(), 0.1), expected,
                1e-5 * expected);
  });
}

TEST(Optimizers, RefuseParametersAroundTheUnitsUntilTheProgramReducesThem) {
  if (world().size() == 1) GTEST_SKIP();
  torch::manual_seed(0);
  NetImpl net({world()});
  optim::SGD optimizer(net.parameters());
  loss_of(net.forward(batch(world().rank(), 0), 0, 0)).backward();
  const at::Tensor before = net.head->weight.clone();
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("lie in no unit"));
  EXPECT_TRUE(net.head->weight.equal(before));
  for (const at::Tensor& p : net.head->parameters()) p.mutable_grad() = world().mean(p.grad());
  optimizer.step();
  EXPECT_FALSE(net.head->weight.equal(before));
}

TEST(Optimizers, LetEachRankTrainAnIgnoredParameter) {
  torch::manual_seed(0);
  const Block block;
  const at::Tensor before = block->one_row.clone();
  auto sharded = fully_shard(block, world(), {.ignored = {block->one_row}});
  optim::SGD optimizer(sharded.parameters(), {.lr = 1});
  loss_of(sharded(batch(world().rank(), 0))).backward();
  optimizer.step();
  EXPECT_TRUE(at::allclose(block->one_row, before - block->one_row.grad()));
}

}  // namespace
}  // namespace shardkit::testing
