// Saves on file systems that keep fewer promises than a local disk, and paths that are none.
#include <gmock/gmock.h>

#include <future>

#include "memory_file_system.h"
#include "shardkit/store/convert.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::string save_to_mount(int version, io::FileSystem& files) {
  return shared_error(
      3, [&](Channel& channel) { save_version("/c", version, channel, {.files = &files}); });
}

TEST(Mounts, SavesWorkWhereLocksAreMandatory) {
  MemoryFileSystem files;
  files.locks_are_mandatory = true;
  for (const int version : {1, 2}) EXPECT_EQ(save_to_mount(version, files), "");
  EXPECT_EQ(load_version("/c", files), 2);
}

TEST(Mounts, SavesWorkWhereAFileAppearsOnlyWhenClosed) {
  MemoryFileSystem files;
  files.shows_open_files = false;
  for (const int version : {1, 2}) EXPECT_EQ(save_to_mount(version, files), "");
  EXPECT_EQ(load_version("/c", files), 2);
  EXPECT_EQ(files.list("/c").size(), 4);
}

TEST(Mounts, ALackOfRenamesIsFoundBeforeAnyDataIsWritten) {
  MemoryFileSystem files;
  ASSERT_EQ(save_to_mount(1, files), "");
  const std::vector<std::string> names = files.list("/c");
  files.before = [](std::string_view operation, const std::string& path) {
    EXPECT_NE(operation, "write") << path;
    if (operation == "rename") fail_inconclusive("Function not implemented");
  };
  const auto advice = AllOf(HasSubstr("Function not implemented"), HasSubstr("write it elsewhere"));
  EXPECT_THAT(save_to_mount(2, files), advice);
  EXPECT_EQ(files.list("/c"), names);
  for (const char* format : {"shardkit", "dcp", "safetensors", "torch"}) {
    const store::ConvertOptions options{.format = store::format_from_name(format), .files = &files};
    const std::string copy = concat("/out/", format);
    EXPECT_THAT(thrown_by([&] { store::convert("/c", copy, options); }), advice);
    EXPECT_TRUE(files.list(copy).empty());
  }
}

TEST(Mounts, AUrlIsNotAPath) {
  for (const char* url :
       {"gs://bucket/run", "s3:/bucket/run", "gs:", "my+store:/x", "file:///tmp/x",
        "simplecache::s3:/bucket", "/home/me/s3:/bucket", "runs/other://x"}) {
    EXPECT_THAT(thrown_by([&] { io::posix_file_system().status(url); }), HasSubstr("is a URL"))
        << url;
    EXPECT_THAT(thrown_by([&] { io::absolute_path(url); }), HasSubstr(url));
  }
  for (const char* path : {"run-12:30/x", "./s4:/x", "/data/lr:/x", "a b:/x"}) {
    EXPECT_EQ(thrown_by([&] { io::refuse_url(path); }), "");
  }
}

/// Counts the exchanges that a rank takes part in.
class CountingChannel final : public Channel {
 public:
  CountingChannel(Channel& inner, std::atomic<int>& count)
      : Channel(inner.rank(), inner.size()), inner_(&inner), count_(&count) {}

 private:
  std::string fold(std::string mine, const Merge& merge) override {
    ++*count_;
    return inner_->combine("counted", mine, merge);
  }

  Channel* inner_;
  std::atomic<int>* count_;
};

TEST(SlowDisks, RanksKeepAnsweringEachOtherDuringASlowWrite) {
  MemoryFileSystem files;
  std::atomic<int> exchanges = 0;
  files.before = [&](std::string_view operation, const std::string& path) {
    if (operation != "sync" || !path.ends_with("1.safetensors")) return;
    // Without answers from this rank, the others would not get beyond their next exchange.
    for (const int until = exchanges + 6; exchanges < until;)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  EXPECT_EQ("", shared_error(2, [&](Channel& channel) {
              CountingChannel counted(channel, exchanges);
              save_version("/c", 1, counted,
                           {.files = &files, .timeout = std::chrono::seconds(60)});
            }));
  EXPECT_EQ(load_version("/c", files), 1);
}

TEST(SlowDisks, AnOperationThatHangsCostsOnlyItsOwnSave) {
  const std::vector<std::pair<std::string, std::string>> hangs{{"create", "1.safetensors"},
                                                               {"sync", "1.safetensors"},
                                                               {"sync", "0.safetensors"},
                                                               {"write", ".pending"}};
  for (const auto& [hung_operation, ending] : hangs) {
    SCOPED_TRACE(hung_operation + ending);
    // Never destroyed, since nothing can wait for the thread of an operation that was left behind.
    static auto& disks = *new std::deque<MemoryFileSystem>;
    MemoryFileSystem& files = disks.emplace_back();
    std::promise<void> wake;
    files.before = [hung_operation, ending, woken = wake.get_future().share(),
                    first = std::make_shared<std::atomic<bool>>(true)](std::string_view operation,
                                                                       const std::string& path) {
      if (operation == hung_operation && path.ends_with(ending) && first->exchange(false))
        woken.wait();
    };
    EXPECT_EQ("", shared_error(2, [&](Channel& channel) {
                const store::SaveOptions hasty{.files = &files,
                                               .timeout = std::chrono::milliseconds(100)};
                EXPECT_THAT(thrown_by([&] { save_version("/c", 1, channel, hasty); }),
                            AllOf(HasSubstr("did not answer"), HasSubstr(ending)));
                save_version("/c", 2, channel, {.files = &files});
              }));
    wake.set_value();
    EXPECT_EQ(load_version("/c", files), 2);
  }
}

}  // namespace
}  // namespace shardkit::test
