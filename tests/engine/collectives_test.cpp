// Buckets, large parameters, running out of memory, and the memory budget.
#include "failing_allocator.h"
#include "mixed_net.h"
#include "shardkit/tensor/pool.h"
#include "twins.h"

namespace shardkit::testing {
namespace {

using ::testing::HasSubstr;

TEST(Collectives, LargeAndSmallUnitsTogether) {
  Twins<MixedNetImpl>().train(3);
}

/// Sweeps the allocation that fails, on the last rank, over a whole forward and a whole backward.
template <typename Impl>
void expect_to_outlive_every_failed_allocation(Twins<Impl> twins) {
  twins.train(2);
  const bool victim = world().rank() == world().size() - 1;
  const at::Tensor x = batch(world().rank(), 0);
  const auto any = [](bool mine) { return world().max(at::scalar_tensor(mine)).item<bool>(); };
  for (const bool in_backward : {false, true}) {
    int failures = 0;
    for (bool failed = true; failed; failures += static_cast<int>(failed)) {
      twins.sharded->zero_grad();
      const at::Tensor loss = in_backward ? twins.sharded_loss(0) : at::Tensor();
      std::string error;
      {
        const FailingAllocator allocator(victim ? failures : -1);
        error = error_of(
            [&] { in_backward ? loss.backward() : (void)twins.sharded(x, world().rank(), 0); });
        failed = allocator.has_failed();
      }
      twins.sharded->reset_iter_state();
      failed = any(failed);
      // A prefetch that fails is tried again, and then nobody throws. Another rank's forward is
      // whole without this one's, but its gradients are not.
      const bool threw = any(victim && error != "nothing was thrown");
      const std::string expected =
          victim ? "no memory" : "failed on another rank|is in reset_iter_state";
      EXPECT_THAT(error, ::testing::ContainsRegex(
                             threw && (victim || in_backward) ? expected : "nothing was thrown"));
      if (failures % 8 == 0) twins.train(1);
    }
    EXPECT_GT(failures, 10);
  }
  twins.train(2);
}

TEST(Collectives, RunningOutOfMemoryOnOneRankLeavesTheNextStepClean) {
  expect_to_outlive_every_failed_allocation(Twins<>());
  if (world().transport() != "c10d") return;
  // With several buckets, some are in flight when it fails.
  if (world().size() == 2) expect_to_outlive_every_failed_allocation(Twins<MixedNetImpl>());
  if (world().size() == 4) {
    expect_to_outlive_every_failed_allocation(Twins<>({}, Mesh::from_environment({.replicas = 2})));
  }
}

TEST(Collectives, ThePoolRunsOutOfMemoryAsTorchDoes) {
  EXPECT_THROW(tensor::Pool().allocate(size_t{1} << 60, at::kCPU), c10::OutOfMemoryError);
}

TEST(Collectives, AMemoryBudgetKeepsWhatSavesTheMost) {
  Twins<> twins = routed([](NetImpl& net, at::Tensor x, int, int) {
    for (const int block : {0, 1, 0, 2}) x = net.blocks[block].forward(x);
    return x;
  });
  const auto gathers_of_a_step = [&](int64_t budget) {
    twins.sharded->set_memory_budget(budget);
    twins.train(6);  // What nobody wants takes some passes to leave the order.
    twins.sharded->summary(/*reset=*/true);
    twins.train(1);
    std::vector<int64_t> gathers;
    for (const UnitSummary& unit : twins.sharded->summary()) gathers.push_back(unit.gathers);
    return gathers;
  };
  const int64_t block = twins.sharded->summary()[1].whole_bytes;
  EXPECT_EQ(gathers_of_a_step(block - 1), (std::vector<int64_t>{1, 4, 2, 2}));
  EXPECT_EQ(gathers_of_a_step(2 * block), (std::vector<int64_t>{1, 1, 2, 1}));
  EXPECT_THAT(error_of([&] { twins.sharded->set_memory_budget(-1); }), HasSubstr("found -1"));
}

TEST(Collectives, TheSummaryCountsBytes) {
  Twins<> twins;
  twins.train(2);
  const UnitSummary root = twins.sharded->summary(/*reset=*/true)[0];
  const at::Tensor rows = twins.sharded->module().head->named_parameters()["weight"];
  const int64_t row_bytes = 4 * (kWidth + 1);
  EXPECT_EQ(root.whole_bytes, 2 * row_bytes);
  EXPECT_EQ(root.shard_bytes, rows.size(0) * row_bytes);
  EXPECT_EQ(root.reductions, 2);
  const int64_t foreign = root.whole_bytes - root.shard_bytes;
  EXPECT_EQ(root.bytes_gathered, world().transport() == "shm" ? 0 : 2 * foreign);
  EXPECT_GE(root.bytes_reduced, 2 * foreign);
  EXPECT_GT(root.reduce_seconds, 0);
  EXPECT_EQ(twins.sharded->summary()[0].reductions, 0);
  EXPECT_THAT(to_string(twins.sharded->summary()), HasSubstr("\nblock2 "));
}

}  // namespace
}  // namespace shardkit::testing
