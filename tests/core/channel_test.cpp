#include <gmock/gmock.h>

#include "shardkit/base/interrupt.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using testing::HasSubstr;

TEST(Channel, DeliversMessagesInRankOrder) {
  EXPECT_EQ("", shared_error(5, [](Channel& channel) {
              const std::string mine(channel.rank(), 'x');
              EXPECT_THAT(channel.all_gather("gather", mine),
                          testing::ElementsAre("", "x", "xx", "xxx", "xxxx"));
              EXPECT_EQ(channel.broadcast("broadcast", mine, 3), "xxx");
              EXPECT_EQ(channel.broadcast("broadcast", mine, 0), "");
            }));
}

TEST(Channel, GivesAllRanksTheLowestFailure) {
  EXPECT_EQ(shared_error(4,
                         [](Channel& channel) {
                           channel.fail_together("work", [&] {
                             if (channel.rank() >= 2) fail("reason ", channel.rank());
                           });
                         }),
            "work: rank 2: reason 2");
}

TEST(Channel, AnInterruptStaysOneOnItsOwnRank) {
  set_interrupt_check([] { throw std::logic_error("Ctrl-C"); });
  EXPECT_EQ("", shared_error(2, [](Channel& channel) {
              const auto work = [&] {
                if (channel.rank() == 1) check_interrupt();
              };
              const auto together = [&] { channel.fail_together("work", work); };
              if (channel.rank() == 1) {
                EXPECT_THROW(together(), std::logic_error);
              } else {
                EXPECT_EQ(thrown_by(together), "work: rank 1: Ctrl-C");
              }
            }));
  set_interrupt_check(nullptr);
}

TEST(Channel, StaysUsableAfterAFailedMergeOrRanksOutOfStep) {
  EXPECT_EQ(
      "", shared_error(3, [](Channel& channel) {
        const auto refuse = [](std::string_view, std::string_view) -> std::string { fail("no"); };
        EXPECT_EQ(thrown_by([&] { channel.combine("merge", "", refuse); }), "no");
        EXPECT_THAT(thrown_by([&] { channel.barrier(channel.rank() == 2 ? "load" : "save"); }),
                    HasSubstr("rank 0 is in save while rank 2 is in load"));
        EXPECT_EQ(channel.broadcast("broadcast", "ok"), "ok");
      }));
}

}  // namespace
}  // namespace shardkit::test
