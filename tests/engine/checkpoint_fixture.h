#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/torch.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/placement.h"
#include "shardkit/layout/geometry.h"
#include "shardkit/shardkit.h"

namespace shardkit::checkpoint {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

template <typename... Parts>
auto throws_with(const Parts&... parts) {
  return ThrowsMessage<Error>(AllOf(HasSubstr(""), HasSubstr(parts)...));
}

/// Parameters that are rows of known wholes, so that every rank knows what it should hold. With no
/// mesh it is the plain model.
struct Rows : torch::nn::Module, Stateful {
  Rows(const Mesh* mesh, double seed, int64_t width = 3) {
    const auto add = [&](torch::nn::Module& owner, const std::string& name,
                         const layout::Shape& shape) {
      const at::Tensor whole = (at::arange(layout::numel(shape)) * seed).sin().view(shape);
      if (mesh == nullptr) return owner.register_parameter(name, whole);
      const layout::Box box =
          layout::chunk(layout::Box::whole(shape), 0, mesh->size(), mesh->rank());
      at::Tensor shard =
          owner.register_parameter(name, whole.narrow(0, box.offsets[0], box.sizes[0]).clone());
      comm::set_placement(shard, {shape, box, true, mesh->state()});
      return shard;
    };
    const auto inner = register_module("outer", std::make_shared<Module>())
                           ->register_module("inner", std::make_shared<Module>());
    weight = add(*inner, "weight", {7, width});
    tiny = add(*inner, "tiny", {1, 2});
    unused = add(*this, "unused", {5});
    count = register_buffer("count", at::full({2}, seed + (mesh ? mesh->rank() : 0)));
  }

  State state() override { return {{"history", history}}; }

  void train_with(torch::optim::Optimizer& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      (weight.pow(3).sum() + tiny.cos().sum()).backward();
      optimizer.step();
    }
  }

  at::Tensor weight, tiny, unused, count;
  std::vector<double> history;
};

inline void expect_same_weights(const Rows& a, const Rows& b) {
  for (const auto& item : a.named_parameters()) {
    EXPECT_TRUE(item.value().equal(b.named_parameters()[item.key()])) << item.key();
  }
}

using MakeOptimizer = std::function<std::unique_ptr<torch::optim::Optimizer>(Rows&, double lr)>;

template <typename Optimizer, typename Options>
MakeOptimizer maker(const Options& options) {
  return [options](Rows& model, double lr) {
    return std::make_unique<Optimizer>(model.parameters(), Options(options).lr(lr));
  };
}

inline std::vector<MakeOptimizer> every_optimizer() {
  using namespace torch::optim;
  return {maker<AdamW>(AdamWOptions().amsgrad(true)),
          maker<Adam>(AdamOptions()),
          maker<SGD>(SGDOptions(1)),
          maker<SGD>(SGDOptions(1).momentum(0.9)),
          maker<RMSprop>(RMSpropOptions().centered(true).momentum(0.5)),
          maker<Adagrad>(AdagradOptions())};
}

class Checkpoint : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "shardkit-XXXXXX";
    root =
        mesh.state()->channel->broadcast("set-up", mesh.rank() == 0 ? mkdtemp(pattern.data()) : "");
    path = root + "/checkpoint";
  }
  void TearDown() override {
    on_rank_0([&] { fs::remove_all(root); });
  }
  void on_rank_0(const std::function<void()>& work) const {
    mesh.barrier();
    if (mesh.rank() == 0) work();
    mesh.barrier();
  }
  static void flip_a_bit(const std::string& folder) {
    for (const auto& file : fs::directory_iterator(folder)) {
      if (file.path().extension() != ".safetensors") continue;
      std::fstream(file.path())
          .seekp(-1, std::ios::end)
          .write("\x55", 1)
          .seekp(-2, std::ios::end)
          .write("\x55", 1);
    }
  }

  Mesh mesh = comm::default_mesh();
  std::string root, path;
  std::vector<std::string> warnings;
  Options options{mesh, [this](const std::string& warning) { warnings.push_back(warning); }};
};

}  // namespace shardkit::checkpoint
