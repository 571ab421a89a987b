// The C++ front on the checking device, against the plain model on the CPU.
#include <filesystem>

#include "../engine/mixed_net.h"
#include "device.h"
#include "shardkit/comm/connect.h"
#include "shardkit/comm/environment.h"
#include "shardkit/comm/gloo_backend.h"
#include "shardkit/comm/rendezvous.h"

namespace shardkit::testing {
namespace {

const at::Device kDevice = checking::the_only_device();

/// Every rank must call it.
Mesh device_mesh(int replicas = 1) {
  const comm::Launch launch = comm::read_launch();
  return Mesh(comm::connect({.peers = comm::meet(launch, comm::default_timeout()),
                             .position = comm::arrange(launch.rank, launch.size, replicas, 0),
                             .device = kDevice,
                             .make_backend = [](const comm::Peers& peers) {
                               return checking::make_backend(comm::make_gloo_backend(peers));
                             }}));
}

template <typename Impl>
struct DeviceTwins : Twins<Impl> {
  explicit DeviceTwins(const Mesh& mesh, const ShardOptions& options = {})
      : Twins<Impl>(options, mesh) {
    this->device = kDevice;
  }
};

class Device : public ::testing::Test {
 protected:
  static void SetUpTestSuite() { checking::register_device(); }

  void TearDown() override {
    const auto locked = checking::lock();
    EXPECT_THAT(checking::take_reports(), ::testing::IsEmpty());
    EXPECT_EQ(checking::open_communicators(), 0);
  }

  static checking::Counts take_counts() {
    const auto locked = checking::lock();
    return checking::take_counts();
  }
};

TEST_F(Device, LargeAndSmallUnitsTrainWithAccumulationOnEachMesh) {
  for (const int replicas : {1, 2, 4}) {
    if (world().size() % replicas != 0) continue;
    DeviceTwins<MixedNetImpl> twins(device_mesh(replicas));
    twins.train(3, [&](int step) {
      twins.sharded->set_requires_gradient_sync(false);
      twins.backward(step + 10);
      twins.sharded->set_requires_gradient_sync(true);
      twins.backward(step);
    });
  }
}

TEST_F(Device, MixedPrecisionFollowsThePlainModel) {
  DeviceTwins<NetImpl> twins(device_mesh(), {.mixed_precision = {at::kBFloat16, at::kFloat}});
  twins.tolerance = 5e-2;
  twins.train();
}

TEST_F(Device, AStepWithClippingNeverMakesTheHostWait) {
  DeviceTwins<NetImpl> twins(device_mesh());
  torch::optim::AdamW theirs(twins.plain->parameters(), 1e-3);
  optim::AdamW ours(twins.sharded.parameters(), {.lr = 1e-3});
  twins.train_with(theirs, ours, 2, [&](int step) {
    twins.backward(step);
    const double norm = torch::nn::utils::clip_grad_norm_(twins.plain->parameters(), 0.1);
    EXPECT_NEAR(optim::clip_grad_norm_(twins.sharded.parameters(), 0.1).item<double>(), norm, 1e-4);
  });
  const at::Tensor x = batch(world().rank(), 0).to(kDevice);
  take_counts();
  ours.zero_grad();
  loss_of(twins.sharded(x, 0, 0)).backward();
  optim::clip_grad_norm_(twins.sharded.parameters(), 0.1);
  ours.step();
  checking::Counts counts = take_counts();
  EXPECT_EQ(counts.host_waits, 0);
  // The four units share two buckets in each pass, and the norms take one more gather.
  EXPECT_EQ(counts.by_name["all_gather"].launches, world().size() > 1 ? 5 : 0);
  EXPECT_EQ(counts.by_name["reduce_scatter"].launches, world().size() > 1 ? 2 : 0);
}

TEST_F(Device, ABackgroundSaveHoldsTheValuesAtTheCall) {
  const auto folder =
      std::filesystem::temp_directory_path() / concat("shardkit-device-", getppid());
  DeviceTwins<NetImpl> twins(device_mesh());
  twins.train(1);
  const checkpoint::State state{{"model", twins.sharded}};
  const checkpoint::PendingSave saving = checkpoint::async_save(state, folder);
  optim::SGD optimizer(twins.sharded.parameters(), {.lr = 1});
  twins.sharded_loss(1).backward();
  optimizer.step();
  saving.wait();
  checkpoint::load(state, folder);
  twins.sharded->zero_grad();
  twins.plain->zero_grad();
  twins.expect_same();
  world().barrier();
  if (world().rank() == 0) std::filesystem::remove_all(folder);
}

TEST_F(Device, ABackendsErrorEndsThePassAndIsNotRetried) {
  if (world().size() == 1) GTEST_SKIP() << "one rank has no backend";
  DeviceTwins<NetImpl> twins(device_mesh());
  twins.train(1);
  take_counts();
  checking::set_link(checking::Link::kDown);
  EXPECT_THAT([&] { (void)twins.sharded_loss(0); },
              ::testing::ThrowsMessage<PeerError>(::testing::HasSubstr("the link is down")));
  checking::set_link(checking::Link::kUp);
  EXPECT_EQ(take_counts().by_name["all_gather"].launches, 1);
}

}  // namespace
}  // namespace shardkit::testing
