// Unusual models and mistakes.
#include <torch/csrc/autograd/function_hook.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>

#include "twins.h"

namespace shardkit::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

struct Resources {
  static Resources now() {
    Resources used;
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      used.mappings += line.find("memfd:shardkit") != std::string::npos ? 1 : 0;
    }
    using Entries = std::filesystem::directory_iterator;
    used.threads = std::distance(Entries("/proc/self/task"), Entries());
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    used.mebibytes = pages * getpagesize() >> 20;
    return used;
  }

  int64_t mappings = 0;
  int64_t threads = 0;
  int64_t mebibytes = 0;
};

TEST(Cases, DroppingAModelAndItsMeshReturnsEverything) {
  Twins<>().train(1);
  const Resources before = Resources::now();
  std::weak_ptr<torch::nn::Module> module;
  {
    const Mesh mesh = Mesh::from_environment();
    // Large enough that malloc maps and unmaps it, whatever it has seen before.
    auto model = fully_shard(torch::nn::Linear(6000, 6000), mesh);
    module = model->module().weak_from_this();
    model(torch::ones({1, 6000})).sum().backward();
    EXPECT_GT(Resources::now().mebibytes, before.mebibytes + 60);
  }
  EXPECT_TRUE(module.expired());
  const Resources after = Resources::now();
  EXPECT_EQ(after.mappings, before.mappings);
  EXPECT_EQ(after.threads, before.threads);
#ifndef __SANITIZE_ADDRESS__  // It keeps freed memory, and finds leaks by itself.
  EXPECT_LT(after.mebibytes, before.mebibytes + 20);
#endif
}

TEST(Cases, TwoDtypesInOneUnit) {
  Twins<>({}, world(), [](NetImpl& net) {
    const at::Tensor extra = net.register_parameter("extra", torch::rand({kWidth}, at::kDouble));
    net.route = [extra](NetImpl& self, const at::Tensor& x, int, int) {
      return self.blocks[0].forward((x * extra).to(at::kFloat));
    };
  }).train();
}

struct TiedImpl : torch::nn::Module {
  struct UserImpl : torch::nn::Module {
    explicit UserImpl(const at::Tensor& shared) : weight(register_parameter("weight", shared)) {}
    at::Tensor forward(const at::Tensor& x) { return torch::tanh(x.matmul(weight)); }
    at::Tensor weight;
  };

  explicit TiedImpl(const Sharder& shard) : weight(torch::randn({kWidth, kWidth}) * 0.3) {
    register_parameter("weight", weight);
    for (const char* name : {"first", "second"}) {
      users.push_back(shard(torch::nn::ModuleHolder<UserImpl>(weight)));
      register_module(name, users.back().ptr());
    }
  }
  at::Tensor forward(const at::Tensor& x, int /*rank*/, int /*step*/) {
    return users[1].forward(users[0].forward(x)).matmul(weight.t());
  }
  at::Tensor weight;
  std::vector<torch::nn::AnyModule> users;
};

TEST(Cases, AWeightTiedAcrossUnits) {
  Twins<TiedImpl> twins({.reshard_after_forward = true});
  EXPECT_EQ(twins.sharded.parameters().size(), 1);
  twins.train();
}

TEST(Cases, RanksUseDifferentParametersOfAUnit) {
  Twins<>({}, world(), [](NetImpl& net) {
    std::vector<at::Tensor> experts;
    for (int i = 0; i < 6; ++i) {
      experts.push_back(
          net.register_parameter("expert" + std::to_string(i), torch::rand({kWidth})));
    }
    net.route = [experts](NetImpl&, const at::Tensor& x, int rank, int step) {
      return x * experts[(rank + step) % 5];
    };
  }).train();
}

TEST(Cases, RanksSkipRepeatAndReorderUnits) {
  for (const int prefetch : {1, 2}) {
    routed(
        [](NetImpl& net, at::Tensor x, int rank, int step) {
          std::mt19937 random(step % 5 == 4 ? 0 : 100 * step + rank);
          for (auto calls = random() % 5; calls > 0; --calls)
            x = net.blocks[random() % 3].forward(x * 0.5);
          return x;
        },
        {.prefetch = prefetch})
        .train(15);
  }
}

TEST(Cases, EvaluationBeforeTheOptimizerIsBuilt) {
  Twins<> twins;
  twins.sharded_loss(0);
  {
    const c10::InferenceMode inference;
    EXPECT_NEAR(twins.sharded_loss(1).item<float>(),
                loss_of(twins.plain->forward(batch(world().rank(), 1), 0, 1)).item<float>(), 1e-5);
  }
  twins.train();
}

struct Opaque {
  at::Tensor hidden;
};

struct Declared {
  at::Tensor shown;
  auto tensors() { return std::tie(shown); }
};

struct ShapesImpl : torch::nn::Module {
  Opaque opaque(const at::Tensor& x) { return {block(x)}; }
  Declared declared(const at::Tensor& x) { return {block(x)}; }
  at::Tensor view(const at::Tensor& x) { return block(x).view({-1}); }
  at::Tensor weight(const at::Tensor& /*x*/) const { return block->up->weight.slice(0, 1); }
  at::Tensor storing(const at::Tensor& x) {
    stored = block(x);
    return block(stored);
  }
  Block block = register_module("block", Block());
  at::Tensor stored;
};

TEST(Cases, OutputsOfAnyShape) {
  torch::manual_seed(0);
  ShapesImpl plain;
  torch::manual_seed(0);
  auto sharded =
      fully_shard(std::make_shared<ShapesImpl>(), world(), {.reshard_after_forward = true});
  const at::Tensor x = batch(0, 0);
  const auto check = [&](auto method, auto to_loss) {
    plain.zero_grad();
    sharded->zero_grad();
    to_loss((plain.*method)(x), plain).square().sum().backward();
    to_loss(sharded->invoke(method, x), sharded->module()).square().sum().backward();
    const at::Tensor shard = sharded->named_parameters()["block.up.weight"];
    EXPECT_TRUE(
        at::allclose(shard.grad(), part_like(shard, plain.block->up->weight.grad()), 1e-4, 1e-5));
  };
  check(&ShapesImpl::opaque, [](const Opaque& out, auto&) { return out.hidden; });
  check(&ShapesImpl::declared, [](const Declared& out, auto&) { return out.shown; });
  check(&ShapesImpl::view, [](const at::Tensor& out, auto&) { return out.mul_(2); });
  check(&ShapesImpl::weight, [](const at::Tensor& out, auto&) { return out; });
  check(&ShapesImpl::storing, [](const at::Tensor& out, auto& self) { return out + self.stored; });

  sharded->invoke(&ShapesImpl::storing, x);
  EXPECT_THAT(error_of([&] { sharded->module().stored.sum().backward(); }),
              AllOf(HasSubstr("ShapesImpl"), HasSubstr("not gathered")));
  check(&ShapesImpl::declared, [](const Declared& out, auto&) { return out.shown; });
}

TEST(Cases, TwoForwardsOneBackwardAndARetainedGraph) {
  Twins<> twins;
  twins.train(3, [&](int step) {
    const at::Tensor loss = twins.sharded_loss(step) + twins.sharded_loss(step + 10);
    loss.backward({}, /*retain_graph=*/true);
    loss.backward();
    for (int rank = 0; rank < world().size(); ++rank) {
      for (const int of : {step, step + 10}) {
        (2 * loss_of(twins.plain->forward(batch(rank, of), rank, of)) / world().size()).backward();
      }
    }
  });
}

TEST(Cases, AutogradGradAndCreateGraph) {
  Twins<> twins;
  const at::Tensor x = batch(0, 0).requires_grad_();
  EXPECT_TRUE(at::allclose(torch::autograd::grad({twins.sharded(x, 0, 0).sum()}, {x})[0],
                           torch::autograd::grad({twins.plain->forward(x, 0, 0).sum()}, {x})[0],
                           1e-5, 1e-6));
  twins.expect_same();
  EXPECT_THAT(
      error_of([&] { torch::autograd::grad({twins.sharded_loss(0)}, twins.sharded.parameters()); }),
      HasSubstr("autograd.grad cannot"));
  EXPECT_THAT(error_of([&] { twins.sharded_loss(0).backward({}, true, /*create_graph=*/true); }),
              HasSubstr("create_graph"));
  twins.train();
}

TEST(Cases, TheStepAfterAnExceptionIsClean) {
  // In steps 100 and 101 each rank fails at another block, in forward and in backward.
  Twins<> twins = routed([](NetImpl& net, at::Tensor x, int rank, int step) {
    for (int i = 0; i < 3; ++i) {
      x = net.blocks[i].forward(x);
      if (i == rank % 3 && step == 100) fail("in forward");
      if (i == rank % 3 && step == 101) {
        x.register_hook([](const at::Tensor&) -> at::Tensor { fail("in backward"); });
      }
    }
    return x;
  });
  twins.train(4, [&](int step) {
    EXPECT_THAT(error_of([&] { twins.sharded_loss(100 + step % 2).backward(); }),
                HasSubstr(step % 2 == 0 ? "in forward" : "in backward"));
    twins.sharded->zero_grad();
    twins.backward(step);
  });
}

TEST(Cases, ACloneIsIndependent) {
  auto model = fully_shard(torch::nn::Sequential(fully_shard(Block(), world()), Block()), world());
  const at::Tensor x = batch(0, 0);
  const at::Tensor before = model(x).detach();
  Sharded<torch::nn::Sequential> copy =
      std::dynamic_pointer_cast<ShardedModule<torch::nn::SequentialImpl>>(model->clone());
  EXPECT_TRUE(copy(x).equal(before));
  optim::SGD optimizer(copy.parameters(), {.lr = 0.1});
  loss_of(copy(x)).backward();
  optimizer.step();
  EXPECT_FALSE(copy(x).equal(before));
  EXPECT_TRUE(model(x).equal(before));
}

TEST(Cases, AModuleInsideAUnitSaysWhatToCall) {
  Twins<> twins;
  NetImpl& net = twins.sharded->module();
  EXPECT_THAT(error_of([&] { net.raw[1]->up(batch(0, 0)); }),
              AllOf(HasSubstr("\"block1\""), HasSubstr("Call the unit itself")));
  twins.sharded->unshard();
  EXPECT_TRUE(net.head->weight.equal(twins.plain->head->weight));
  twins.sharded->reshard();
  twins.train();
}

TEST(Cases, TheOptimizerStepsInsideBackward) {
  struct Step : torch::autograd::PostAccumulateGradHook {
    void operator()(const at::Tensor& leaf) override {
      leaf.detach().sub_(leaf.grad(), 0.1);
      leaf.mutable_grad().reset();
    }
  };
  Twins<> twins;
  for (const at::Tensor& shard : twins.sharded.parameters()) {
    torch::autograd::impl::set_post_acc_grad_hooks(shard, std::make_unique<Step>());
  }
  for (int step = 0; step < 3; ++step) {
    twins.backward(step);
    for (const at::Tensor& whole : twins.plain->parameters()) Step()(whole);
  }
  twins.expect_same();
}

TEST(Cases, ReplacedParametersAreAdopted) {
  Twins<> twins;
  twins.train(1);
  for (const auto& list :
       {twins.plain->parameters(), std::vector<at::Tensor>(twins.sharded.parameters())}) {
    for (const at::Tensor& parameter : list) parameter.set_data(parameter.detach() * 0.5);
  }
  twins.train(2);
  twins.plain->zero_grad();
  twins.sharded->zero_grad();
  twins.plain->to(at::kDouble);
  twins.sharded->to(at::kDouble);
  const at::Tensor x = batch(0, 0).to(at::kDouble);
  EXPECT_TRUE(at::allclose(twins.sharded(x, 0, 0), twins.plain->forward(x, 0, 0), 1e-4, 1e-5));
}

TEST(Cases, ReplicasSeededDifferentlyAgree) {
  const Mesh mesh = Mesh::from_environment({.shards = 1});
  torch::manual_seed(world().rank());
  auto model = fully_shard(Block(), mesh);
  for (const at::Tensor& shard : model.parameters()) EXPECT_TRUE(mesh.max(shard).equal(shard));
}

TEST(Cases, ScalarsAndReplicasInitialisedAfterShardingAgree) {
  for (const int shards : {1, world().size()}) {
    const Mesh mesh = Mesh::from_environment({.shards = shards});
    auto model = fully_shard(Block(), mesh);
    torch::manual_seed(world().rank());
    for (const at::Tensor& shard : model.parameters()) shard.detach().uniform_();
    const at::Tensor output = model(batch(0, 0)).detach();
    EXPECT_TRUE(mesh.max(output).equal(output));
  }
}

TEST(Cases, ShardsThatWerePutAsideKeepTheirValues) {
  Twins<> twins;
  twins.train(1);
  std::vector<at::Tensor> trained;
  for (const at::Tensor& shard : twins.sharded.parameters()) {
    trained.push_back(shard.detach());
    shard.set_data(at::ones_like(shard));
  }
  twins.sharded_loss(0);
  for (size_t i = 0; i < trained.size(); ++i) twins.sharded.parameters()[i].set_data(trained[i]);
  twins.train(2);
}

/// Adds a loss of its own to the caller's list, after it has computed its output.
struct PenalisedImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x, std::vector<at::Tensor>& penalties) {
    const at::Tensor output = linear(x);
    penalties.push_back(linear(output).square().sum());
    return output;
  }
  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(kWidth, kWidth));
};

TEST(Cases, ForwardMayWriteToAnArgument) {
  for (const auto dtype : {std::optional<at::ScalarType>(), std::optional(at::kDouble)}) {
    torch::manual_seed(0);
    PenalisedImpl plain;
    torch::manual_seed(0);
    auto model = fully_shard(std::make_shared<PenalisedImpl>(), world(),
                             {.reshard_after_forward = true, .mixed_precision = {dtype}});
    const at::Tensor x = batch(0, 0);
    std::vector<at::Tensor> theirs;
    std::vector<at::Tensor> ours;
    for (int i = 0; i < 3; ++i) plain.forward(x, theirs);
    model(x, ours);
    model->forward(x, ours);
    model->invoke(&PenalisedImpl::forward, x, ours);
    ASSERT_EQ(ours.size(), 3);
    at::stack(theirs).sum().backward();
    at::stack(ours).sum().backward();
    const at::Tensor shard = model.parameters()[0];
    EXPECT_TRUE(shard.grad().allclose(part_like(shard, plain.linear->weight.grad()), 1e-4, 1e-4));
  }
}

TEST(Mistakes, AWrongMeshSize) {
  EXPECT_THAT(error_of([] { Mesh::from_environment({.replicas = 5}); }),
              HasSubstr(concat("cannot arrange ", world().size(), " rank")));
  if (world().size() == 1) return;
  EXPECT_THAT(error_of([] { Mesh::from_environment({.shards = world().rank() == 1 ? 1 : 0}); }),
              HasSubstr("every rank must ask for the same"));
}

TEST(Mistakes, ModelsThatDiffer) {
  if (world().size() == 1) GTEST_SKIP();
  const bool odd_one = world().rank() == 1;
  EXPECT_THAT(
      error_of([&] { (void)fully_shard(torch::nn::Linear(2, odd_one ? 4 : 3), world()); }),
      HasSubstr("rank 0 has \"weight\" float32 [3, 2] where rank 1 has \"weight\" float32 [4, 2]"));
  auto model = fully_shard(Block(), world());
  model.parameters()[0].set_requires_grad(!odd_one);
  EXPECT_THAT(error_of([&] { model(batch(0, 0)); }), HasSubstr("require gradients"));
  EXPECT_THAT(error_of([&] { odd_one ? world().barrier() : (void)model(batch(0, 0)); }),
              AllOf(HasSubstr("out of step"), HasSubstr("BlockImpl")));
  Twins<>().train(1);
}

// Run by tests/python/test_cpp_launch.py, since it ends or stops a rank.
TEST(Launched, DISABLED_LosingARank) {
  const auto number = [](const char* name) { return std::stoi(std::getenv(name)); };
  Twins<> twins = routed([&](NetImpl& net, at::Tensor x, int rank, int step) {
    x = net.blocks[0].forward(x);
    if (step == 100 && rank == number("VICTIM")) std::raise(number("SIGNAL"));
    return net.blocks[1].forward(x);
  });
  twins.train(1);
  EXPECT_THAT(error_of([&] { twins.sharded_loss(100).backward(); }),
              ::testing::ContainsRegex(concat("rank ", number("VICTIM"), ".*(died|not answer)")));
}

}  // namespace
}  // namespace shardkit::testing
