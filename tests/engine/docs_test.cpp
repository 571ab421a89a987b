// The C++ samples of the docs, word for word; tests/package/test_docs.py checks that.
#include <filesystem>

#include "twins.h"

namespace shardkit::testing::docs {
namespace {

struct Config {
  int layers = 2;
};

struct BlockImpl : torch::nn::LinearImpl {
  explicit BlockImpl(const Config& /*config*/) : LinearImpl(kWidth, kWidth) {}
};
TORCH_MODULE(Block);

struct GptImpl : torch::nn::Module {
  GptImpl(const Config& config, const shardkit::Mesh& mesh) {
    for (int i = 0; i < config.layers; ++i) {
      blocks.push_back(
          register_module("block" + std::to_string(i), shardkit::fully_shard(Block(config), mesh)));
    }
  }

  torch::Tensor forward(torch::Tensor x) {
    for (auto& block : blocks) x = block(x);
    return head(x).square().mean();
  }

  std::vector<shardkit::Sharded<Block>> blocks;
  torch::nn::Linear head = register_module("head", torch::nn::Linear(kWidth, 2));
};
TORCH_MODULE(Gpt);

/// Every rank works in the same empty folder.
class Docs : public ::testing::Test {
 protected:
  void SetUp() override {
    const auto id = world().max(at::scalar_tensor(getpid(), at::kLong)).item<int64_t>();
    folder_ = std::filesystem::temp_directory_path() / concat("shardkit-docs-", id);
    if (world().rank() == 0) std::filesystem::create_directories(folder_);
    world().barrier();
    std::filesystem::current_path(folder_);
  }

  void TearDown() override {
    std::filesystem::current_path(before_);
    world().barrier();
    if (world().rank() == 0) std::filesystem::remove_all(folder_);
  }

  Config config;
  at::Tensor tokens = batch(world().rank(), 0);

 private:
  std::filesystem::path before_ = std::filesystem::current_path();
  std::filesystem::path folder_;
};

TEST_F(Docs, Readme) {
  int64_t step = 1;
  auto mesh = shardkit::Mesh::from_environment();
  auto model = shardkit::fully_shard(Gpt(config, mesh), mesh);
  shardkit::optim::AdamW optimizer(model.parameters(), {.lr = 3e-4});
  model(tokens).backward();
  optimizer.step();
  shardkit::checkpoint::save({{"model", model}, {"optimizer", optimizer}, {"step", step}},
                             "run/latest");
  step = 0;
  checkpoint::load({{"step", step}}, "run/latest", {.mesh = mesh});
  EXPECT_EQ(step, 1);
}

TEST_F(Docs, Optimizers) {
  auto model = fully_shard(Gpt(config, world()), world());
  std::vector<at::Tensor> matrices;
  std::vector<at::Tensor> vectors;
  for (const auto& shard : model.parameters())
    (shard.dim() == 2 ? matrices : vectors).push_back(shard);
  const at::Tensor loss = model(tokens);

  shardkit::optim::AdamW optimizer(
      {{matrices, {.lr = 3e-4, .weight_decay = 0.1}}, {vectors, {.lr = 3e-4, .weight_decay = 0}}});
  loss.backward();
  shardkit::optim::clip_grad_norm_(model.parameters(), 1.0);
  optimizer.step();
  EXPECT_LT(world().mean(model(tokens)).item<double>(), world().mean(loss).item<double>());
}

struct Loader : checkpoint::Stateful {
  checkpoint::State state() override { return {{"epoch", epoch}, {"seen", seen}}; }
  int epoch = 0;
  std::vector<int64_t> seen;
};

TEST_F(Docs, Checkpoints) {
  const Mesh& mesh = world();
  auto model = fully_shard(Gpt(config, mesh), mesh);
  optim::AdamW optimizer(model.parameters());
  at::Generator generator = at::detail::createCPUGenerator(mesh.rank());
  const int64_t steps = 100;
  const auto train_step = [] {};

  namespace checkpoint = shardkit::checkpoint;

  int64_t step = 0;
  const checkpoint::State state{{"model", model},
                                {"optimizer", optimizer},
                                {"step", step},
                                {"random", checkpoint::PerRank(generator)}};
  checkpoint::save(state, "latest");
  checkpoint::load(state, "latest");
  checkpoint::async_save(state, "latest").wait();
  if (mesh.rank() == 0) checkpoint::convert("latest", "state.pt");

  checkpoint::Manager manager("run", mesh, {.keep_last = 2, .catch_sigterm = true});
  manager.resume(state);
  while (step < steps) {
    train_step();
    if (++step % 100 == 0) manager.save(state, step);
    if (manager.save_if_terminated(state, step)) break;
  }
  EXPECT_EQ(manager.steps(), std::vector<int64_t>{100});

  Loader saved;
  Loader loaded;
  saved.seen = {4, 2};
  checkpoint::save({{"loader", saved}}, "loader");
  checkpoint::load({{"loader", loaded}}, "loader");
  EXPECT_EQ(loaded.seen, saved.seen);
}

TEST_F(Docs, StateDicts) {
  auto model = fully_shard(Gpt(config, world()), world());
  optim::AdamW optimizer(model.parameters());
  checkpoint::save({{"model", model}, {"optimizer", optimizer}}, "latest");
  const auto plain_model = std::make_shared<torch::nn::Module>();
  for (const char* name : {"block0", "block1"}) plain_model->register_module(name, Block(config));
  const auto head = plain_model->register_module("head", torch::nn::Linear(kWidth, 2));

  namespace state = shardkit::state;

  state::StateDicts dicts = state::get_state_dict(*model, optimizer);
  shardkit::checkpoint::load({{"model", dicts.model}, {"optimizer", dicts.optimizer}}, "latest");
  state::set_state_dict(*model, optimizer, dicts);

  const state::StateDict full = state::get_model_state_dict(*model, {.full_state_dict = true});
  const torch::Tensor weight = full.tensor("head.weight");
  state::set_model_state_dict(*plain_model, full);
  EXPECT_TRUE(head->weight.equal(weight));
}

}  // namespace
}  // namespace shardkit::testing::docs
