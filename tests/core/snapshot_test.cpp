// Slots, and their way between hosts.
#include <gmock/gmock.h>

#include "shardkit/store/local/lineage.h"
#include "shardkit/store/local/publish.h"
#include "shardkit/store/local/recover.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

namespace local = store::local;
using testing::HasSubstr;

constexpr std::chrono::milliseconds kLongPatience{20'000};

local::Hosts join_hosts(const ScratchFolder& scratch, const std::string& letters,
                        Channel& channel) {
  return {concat(scratch.path(), "/", letters[channel.rank()]), scratch.path(),
          [] { return "127.0.0.1"; }, kLongPatience, channel};
}

TEST(Snapshots, ALostHostsPartsAreReadFromTheNextInAnyShape) {
  const ScratchFolder scratch;
  const layout::Shape shape{301, 500};
  local::write_lineage(io::posix_file_system(), scratch.path(), {.attempt = 7});
  EXPECT_EQ(shared_error(4,
                         [&](Channel& channel) {
                           const local::Hosts hosts = join_hosts(scratch, "abbc", channel);
                           local::Publisher publisher(hosts);
                           for (const int step : {1, 2, 3}) {
                             RankState state;
                             state.set("w", state.rows(step, shape, channel));
                             const local::Label label{100U + step,   7, step, step, channel.rank(),
                                                      channel.size()};
                             publisher.publish(state.snapshot, /*is_reserved=*/false, label,
                                               label.id - 1, channel);
                             channel.barrier("test");
                           }
                         }),
            "");

  EXPECT_EQ(shared_error(2,
                         [&](Channel& channel) {
                           const local::Hosts hosts = join_hosts(scratch, "ca", channel);
                           const local::Recovered found = local::recover(
                               hosts, scratch.path(), io::posix_file_system(), channel);
                           ASSERT_EQ(found.label.value_or(local::Label{}).step, 3);
                           EXPECT_EQ(found.add_second_copies(), "");
                           const layout::Box box =
                               layout::chunk(layout::Box::whole(shape), 1, 2, channel.rank());
                           EXPECT_EQ(read_box(*found.source, 0, box),
                                     pattern_bytes(3, DType::kFloat32, shape, box));
                           channel.barrier("test");
                         }),
            "");
}

TEST(Snapshots, ANeighbourThatIsSilentOrDeadCostsOnlyThePatience) {
  const auto send_to = [](const std::string& port) {
    return thrown_by([&] {
      local::send_copy({{"127.0.0.1", port}}, std::chrono::milliseconds(50), 0, 0, {}, {}, "");
    });
  };
  const io::Socket listener = io::Socket::listen("127.0.0.1");
  EXPECT_THAT(send_to(listener.port()), HasSubstr("timed out"));
  const std::string port = listener.port();
  listener.shut_down();
  EXPECT_THAT(send_to(port), HasSubstr("refused"));
}

TEST(Snapshots, AServerAnswersOnlyItsOwnJobAndTakesNoOlderCopy) {
  const ScratchFolder scratch;
  const local::SlotServer server(scratch.path() + "/host", "127.0.0.1", kLongPatience);
  const io::Socket idle = io::Socket::connect(server.contact().endpoint, kLongPatience);
  const auto send = [](const local::Contact& to, int64_t sequence, std::string_view text) {
    return thrown_by([&] {
      local::send_copy(to, kLongPatience, 0, 0, {.id = 1, .sequence = sequence},
                       std::array{io::as_bytes(text)}, "");
    });
  };
  const local::Contact stranger{server.contact().endpoint, server.contact().token + 1};
  EXPECT_EQ(send(server.contact(), 2, "new"), "");
  EXPECT_NE(send(server.contact(), 1, "old"), "");
  EXPECT_NE(send(stranger, 3, "bad"), "");

  std::string text = "...";
  const auto fetch = [&](const local::Contact& from) {
    return thrown_by([&] {
      local::fetch_range(from, kLongPatience, {1, 0, 0}, 0,
                         std::as_writable_bytes(std::span(text)));
    });
  };
  EXPECT_NE(fetch(stranger), "");
  EXPECT_EQ(fetch(server.contact()), "");
  EXPECT_EQ(text, "new");
}

}  // namespace
}  // namespace shardkit::test
