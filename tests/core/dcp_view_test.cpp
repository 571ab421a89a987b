// A checkpoint that DCP opens too has two commits. Each index must be whole at every moment.
#include "shardkit/store/dcp_view.h"

#include <gmock/gmock.h>

#include "memory_file_system.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/foreign/readers.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using format::Packing;
using testing::AnyOf;
using testing::HasSubstr;

const std::string kBoth = "/run/both";

std::string save_packed(int ranks, int version, io::FileSystem& files, Packing packing) {
  return shared_error(ranks, [&](Channel& channel) {
    save_version(kBoth, version, channel, {.files = &files, .packing = packing});
  });
}

/// The version that a reader of .metadata alone finds, or 0 if there is no such file.
int version_for_dcp(io::FileSystem& files) {
  const std::string index = kBoth + "/.metadata";
  if (!files.status(index)) return 0;
  const auto source = store::foreign::open_dcp(kBoth, {index}, files);
  source->verify({});
  const auto version = static_cast<int>(source->tree().as_dict().at("version").as_int());
  EXPECT_TRUE(holds_pattern(*source, 0, version) && holds_pattern(*source, 1, version + 1000));
  return version;
}

/// The next save must work, and leave its two indexes and three data files alone in the folder.
void expect_next_save_to_tidy(io::FileSystem& files) {
  EXPECT_EQ(save_packed(2, 9, files, Packing::kDcp), "");
  EXPECT_EQ(load_version(kBoth, files), 9);
  EXPECT_EQ(version_for_dcp(files), 9);
  EXPECT_EQ(files.list(kBoth).size(), 5);
}

/// Calls `check` with every state in which a loss of power during `work` could leave the disk.
void for_each_power_loss(MemoryFileSystem& files, const std::function<void()>& work,
                         const std::function<void(MemoryFileSystem&)>& check) {
  std::vector<std::unique_ptr<MemoryFileSystem>> disks;
  std::mutex mutex;
  files.after = [&](std::string_view operation, const std::string&) {
    if (operation == "status" || operation == "read") return;
    const std::scoped_lock lock(mutex);
    for (uint64_t kept = 0; kept < uint64_t{1} << files.unsynced_changes(); ++kept)
      disks.push_back(files.after_power_loss(kept));
  };
  work();
  files.after = {};
  for (const auto& disk : disks) check(*disk);
}

TEST(DcpView, LosingPowerLeavesEachIndexWholeAndDcpsNeverAhead) {
  for (const Packing packing : {Packing::kDcp, Packing::kSafetensors}) {
    MemoryFileSystem files;
    ASSERT_EQ(save_packed(2, 1, files, Packing::kDcp), "");
    const int last = packing == Packing::kDcp ? 2 : 0;
    std::set<std::pair<int, int>> seen;
    for_each_power_loss(
        files, [&] { EXPECT_EQ(save_packed(1, 2, files, packing), ""); },
        [&](MemoryFileSystem& disk) {
          store::clear_leftovers(disk, kBoth);
          if (seen.emplace(load_version(kBoth, disk), version_for_dcp(disk)).second)
            expect_next_save_to_tidy(disk);
        });
    EXPECT_EQ(seen, (std::set<std::pair<int, int>>{{1, 1}, {2, 1}, {2, last}}));
    EXPECT_EQ(version_for_dcp(*files.after_power_loss(0)), last);
  }
}

TEST(DcpView, LosingPowerWhileDeletingLeavesNoIndexWithoutItsData) {
  MemoryFileSystem files;
  ASSERT_EQ(save_packed(2, 1, files, Packing::kDcp), "");
  for_each_power_loss(
      files, [&] { store::remove_checkpoint(files, kBoth); },
      [](MemoryFileSystem& disk) {
        EXPECT_THAT(version_for_dcp(disk), AnyOf(0, 1));
        EXPECT_TRUE(!store::has_manifest(disk, kBoth) || load_version(kBoth, disk) == 1);
      });
  EXPECT_FALSE(files.status(kBoth));
}

TEST(DcpView, AFailureAtAnyOperationLeavesEachIndexWhole) {
  for (const auto hook : {&MemoryFileSystem::before, &MemoryFileSystem::after}) {
    for (int at = 0;; ++at) {
      SCOPED_TRACE(at);
      MemoryFileSystem files;
      ASSERT_EQ(save_packed(2, 1, files, Packing::kDcp), "");
      int count = 0;
      files.*hook = [&](std::string_view, const std::string&) {
        if (count++ == at) fail("Input/output error");
      };
      const int oldest = save_packed(1, 2, files, Packing::kDcp).empty() ? 2 : 1;
      files.*hook = {};
      if (count <= at) break;
      EXPECT_GE(load_version(kBoth, files), oldest);
      EXPECT_GE(version_for_dcp(files), oldest);
      expect_next_save_to_tidy(files);
    }
  }
}

TEST(DcpView, AnotherJobMaySaveAtAnyOperation) {
  for (const bool has_locks : {true, false}) {
    for (int at = 0;; ++at) {
      SCOPED_TRACE(at);
      MemoryFileSystem files;
      files.has_locks = has_locks;
      ASSERT_EQ(save_packed(1, 1, files, Packing::kDcp), "");
      int count = 0;
      files.before = [&](std::string_view, const std::string&) {
        if (count++ != at) return;
        EXPECT_EQ(save_packed(1, 3, files, Packing::kDcp), "");
      };
      const std::string error = save_packed(1, 2, files, Packing::kDcp);
      files.before = {};
      if (count <= at) break;
      EXPECT_TRUE(error.empty() || !has_locks) << error;
      EXPECT_GE(load_version(kBoth, files), 2);
      EXPECT_EQ(version_for_dcp(files), load_version(kBoth, files));
    }
  }
}

TEST(DcpView, VerifyFindsAFlippedBitThatEitherReaderWouldMeet) {
  MemoryFileSystem files;
  ASSERT_EQ(save_packed(2, 1, files, Packing::kDcp), "");
  for (const std::string& name : files.list(kBoth)) {
    std::string& bytes = files.contents(io::join_path(kBoth, name));
    for (size_t at = 0; at < bytes.size(); at += 3) {
      bytes[at] ^= static_cast<char>(1 << (at % 8));
      const std::string error = thrown_by([&] {
        load_version(kBoth, files);
        store::verify_dcp_view(files, kBoth);
      });
      // A zip has padding and fields that nobody reads.
      if (error.empty()) {
        ASSERT_EQ(load_version(kBoth, files) + version_for_dcp(files), 2) << name << at;
      }
      bytes[at] ^= static_cast<char>(1 << (at % 8));
    }
  }
  files.remove(kBoth + "/.metadata");
  EXPECT_THAT(thrown_by([&] { store::verify_dcp_view(files, kBoth); }), HasSubstr("is missing"));
}

}  // namespace
}  // namespace shardkit::test
