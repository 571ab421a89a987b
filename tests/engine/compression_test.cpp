// int8 collectives from C++. The Python tests look at the rounding itself.
#include "twins.h"

namespace shardkit::testing {
namespace {

TEST(Compression, ALayerFollowsThePlainOneWithinRounding) {
  for (const int replicas : {1, world().size() % 2 == 0 ? 2 : 1}) {
    const auto make = [] {
      torch::manual_seed(0);
      return torch::nn::Linear(kWidth, 331);
    };
    torch::nn::Linear plain = make();
    const Mesh mesh = Mesh::from_environment({.replicas = replicas});
    auto model = fully_shard(make(), mesh, {.compression = {at::kChar, at::kChar}});
    for (int rank = 0; rank < mesh.size(); ++rank)
      (loss_of(plain(batch(rank, 0))) / mesh.size()).backward();
    const at::Tensor output = model(batch(mesh.rank(), 0));
    loss_of(output).backward();
    const auto error = (output - plain(batch(mesh.rank(), 0))).abs().max().item<double>();
    EXPECT_LT(error, 0.02);
    EXPECT_EQ(error > 1e-4, mesh.shards() > 1);
    const at::Tensor shard = model.parameters()[0];
    EXPECT_TRUE(shard.equal(part_like(shard, plain->weight)));
    const at::Tensor expected = part_like(shard, plain->weight.grad());
    EXPECT_LT(((shard.grad() - expected).norm() / expected.norm()).item<double>(), 0.03);
  }
}

TEST(Compression, OtherDtypesAreRefusedByName) {
  const torch::nn::Linear layer(3, 3);
  EXPECT_THAT(error_of([&] {
                (void)fully_shard(layer, world(), {.compression = {.gradients = at::kHalf}});
              }),
              ::testing::HasSubstr("compression.gradients is float16"));
  layer.ptr()->to(at::kDouble);
  EXPECT_THAT(error_of([&] { (void)fully_shard(layer, world(), {.compression = {at::kChar}}); }),
              ::testing::HasSubstr("not float64"));
}

}  // namespace
}  // namespace shardkit::testing
