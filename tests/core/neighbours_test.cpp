// Saves into a folder that holds a DCP checkpoint, under failures and lost power.
#include <gmock/gmock.h>

#include "memory_file_system.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/writers.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

/// Leaves /c with our version 1, and DCP's version 2 saved over it, under each of these indexes.
void save_dcp_over_ours(MemoryFileSystem& files, const std::vector<std::string>& indexes) {
  SoloChannel channel;
  save_version("/c", 1, channel, {.files = &files});
  save_version("/source", 2, channel, {.files = &files});
  store::foreign::write_dcp("/c", *store::open("/source", files), {.files = &files});
  const std::string index = files.contents("/c/.metadata");
  files.remove("/c/.metadata");
  for (const std::string& name : indexes) {
    const auto file = files.create("/c/" + name);
    file->append(io::as_bytes(index));
    file->sync_and_close();
  }
  files.sync_folder("/c");
}

TEST(Neighbours, LosingPowerWhileSavingOverDcpLeavesItOrTheNewCheckpoint) {
  for (const std::vector<std::string>& indexes : {std::vector<std::string>{".metadata"},
                                                  {"__0.metadata"},
                                                  {".metadata", "__0.metadata", "__1.metadata"}}) {
    MemoryFileSystem files;
    save_dcp_over_ours(files, indexes);
    ASSERT_EQ(load_version("/c", files), 2);
    files.after = [&](std::string_view, const std::string&) {
      for (uint64_t survivors = 0; survivors < uint64_t{1} << files.unsynced_changes();
           ++survivors) {
        const auto disk = files.after_power_loss(survivors);
        // Stock DCP, which goes by its index alone, must agree on what the folder holds.
        EXPECT_EQ(load_version("/c", *disk), disk->status("/c/" + indexes.front()) ? 2 : 3);
      }
    };
    SoloChannel channel;
    save_version("/c", 3, channel, {.files = &files});
    const auto disk = files.after_power_loss(0);
    for (const std::string& name : indexes) EXPECT_FALSE(disk->status("/c/" + name));
  }
}

TEST(Neighbours, ASaveThatCannotRetireDcpFails) {
  MemoryFileSystem files;
  save_dcp_over_ours(files, {".metadata"});
  files.before = [](std::string_view operation, const std::string& path) {
    if (operation == "rename" && path == "/c/.metadata") fail_inconclusive("Permission denied");
  };
  SoloChannel channel;
  EXPECT_THAT(thrown_by([&] { save_version("/c", 3, channel, {.files = &files}); }),
              testing::HasSubstr("Permission denied"));
  EXPECT_EQ(load_version("/c", files), 2);
}

}  // namespace
}  // namespace shardkit::test
