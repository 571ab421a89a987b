#include "checkpoint_fixture.h"

namespace shardkit::checkpoint {
namespace {

TEST_F(Checkpoint, EntriesOfAnOlderFileLoadFromBesideAnUnknownClass) {
  const std::string file = SHARDKIT_TEST_DATA "/checkpoints/python2.pth";
  std::vector<at::Tensor> views;
  int64_t seen = 0;
  load({{"views", views}, {"seen", seen}}, file, options);
  EXPECT_EQ(seen, int64_t{1} << 40);
  EXPECT_TRUE(views.at(0).equal(at::arange(24).view({4, 6}).t().to(at::kHalf)));
  EXPECT_THAT([&] { read(file, {"seen", "args"}, options); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("argparse.Namespace")));
}

}  // namespace
}  // namespace shardkit::checkpoint
