#include <gtest/gtest.h>

#include "shardkit/base/fail.h"

namespace shardkit {
namespace {

TEST(Concat, IgnoresTheProgramsLocale) {
  struct German : std::numpunct<char> {
    char do_decimal_point() const override { return ','; }
    char do_thousands_sep() const override { return '.'; }
    std::string do_grouping() const override { return "\3"; }
  };
  const std::locale before = std::locale::global({std::locale::classic(), new German});
  const std::string text = concat("rank", 1234, " ", 0.5);
  std::locale::global(before);
  EXPECT_EQ(text, "rank1234 0.5");
}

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
