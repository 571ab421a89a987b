// Muon on shards, against its definition in double precision on whole matrices.
#include "checkpoint_fixture.h"
#include "twins.h"

namespace shardkit::testing {
namespace {

struct MatricesImpl : torch::nn::Module {
  MatricesImpl() {
    torch::manual_seed(0);
    for (const auto& shape : std::vector<std::vector<int64_t>>{{13, 7}, {2, 9}, {3, 6, 10}}) {
      register_parameter(concat("w", parameters().size()), torch::randn(shape));
    }
  }
};
TORCH_MODULE(Matrices);

/// The iteration acts on each singular value by itself.
at::Tensor orthogonalised(const at::Tensor& matrix) {
  auto [u, values, vh] = at::linalg_svd(matrix.to(at::kDouble), false);
  values = values / values.norm(2, {-1}, true);
  for (int i = 0; i < 5; ++i)
    values = 3.4445 * values - 4.7750 * values.pow(3) + 2.0315 * values.pow(5);
  return (u * values.unsqueeze(-2)).matmul(vh).to(at::kFloat);
}

at::Tensor muon_gradient(const at::Tensor& like, int step) {
  return at::randn(like.sizes(), at::detail::createCPUGenerator(step));
}

void take_muon_steps(optim::Muon& optimizer, int first, int end) {
  const std::vector<at::Tensor> wholes = Matrices()->parameters();
  for (int step = first; step < end; ++step) {
    for (size_t i = 0; i < wholes.size(); ++i) {
      const at::Tensor& shard = optimizer.param_groups()[0].params()[i];
      shard.mutable_grad() = part_like(shard, muon_gradient(wholes[i], step)).clone();
    }
    optimizer.step();
  }
}

TEST(Muon, FollowsItsDefinitionOnFlatAndHybridMeshes) {
  for (const int replicas : {1, world().size() % 2 == 0 ? 2 : 1}) {
    const auto model = fully_shard(Matrices(), Mesh::from_environment({.replicas = replicas}));
    optim::Muon optimizer(model.parameters(), {.lr = 1, .weight_decay = 0.2});
    optimizer.param_groups()[0].options().set_lr(0.05);
    take_muon_steps(optimizer, 0, 10);
    const std::vector<at::Tensor> starts = Matrices()->parameters();
    for (size_t i = 0; i < starts.size(); ++i) {
      at::Tensor weight = starts[i].detach();
      at::Tensor momentum = at::zeros_like(weight);
      const double rate = 0.05 * (i == 0 ? std::sqrt(13.0 / 7) : 1);
      for (int step = 0; step < 10; ++step) {
        const at::Tensor grad = muon_gradient(weight, step);
        momentum = 0.95 * momentum + 0.05 * grad;
        weight = 0.99 * weight - rate * orthogonalised(0.05 * grad + 0.95 * momentum);
      }
      const at::Tensor shard = model.parameters()[i];
      EXPECT_TRUE(at::allclose(shard, part_like(shard, weight), 0, 0.01)) << i;
    }
  }
}

TEST(Muon, RefusesVectorsAndUnknownOptions) {
  using ::testing::HasSubstr;
  EXPECT_THAT(error_of([] { optim::Muon({torch::ones(3)}); }), HasSubstr("1 dimensions"));
  EXPECT_THAT(error_of([] { optim::Muon({torch::ones({3, 3})}, {.adjust_lr_fn = "best"}); }),
              HasSubstr("best"));
}

struct MuonCheckpoint : checkpoint::Checkpoint {};

TEST_F(MuonCheckpoint, ResumesWithItsOptionsAndMomentum) {
  const auto model = fully_shard(Matrices(), world());
  const auto copy = fully_shard(Matrices(), world());
  optim::Muon optimizer(model.parameters(),
                        {.lr = 0.1, .ns_steps = 3, .adjust_lr_fn = "match_rms_adamw"});
  optim::Muon fresh(copy.parameters());
  take_muon_steps(optimizer, 0, 2);
  checkpoint::save({{"model", model}, {"optimizer", optimizer}}, path);
  checkpoint::load({{"model", copy}, {"optimizer", fresh}}, path);
  take_muon_steps(optimizer, 2, 4);
  take_muon_steps(fresh, 2, 4);
  for (size_t i = 0; i < 3; ++i) EXPECT_TRUE(copy.parameters()[i].equal(model.parameters()[i]));
}

}  // namespace
}  // namespace shardkit::testing
