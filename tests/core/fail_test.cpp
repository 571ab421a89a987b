#include "shardkit/base/fail.h"

#include <gtest/gtest.h>

namespace shardkit {
namespace {

TEST(Quote, EscapesWhatCouldSteerATerminal) {
  EXPECT_EQ(quote("a\x1b[2J\"é"), "\"a\\x1b[2J\\\"é\"");
}

TEST(NameRanks, CutsALongList) {
  EXPECT_EQ(name_ranks({2}), "rank 2");
  EXPECT_EQ(name_ranks({0, 3}), "ranks 0, 3");
  EXPECT_TRUE(name_ranks(std::vector<int>(20, 1)).ends_with("1 and 4 more"));
}

}  // namespace
}  // namespace shardkit
