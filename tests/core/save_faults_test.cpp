// Checkpoints under failed operations, lost power, damage, other jobs and killed processes.
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "memory_file_system.h"
#include "shardkit/format/safetensors.h"
#include "shardkit/store/folder.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::HasSubstr;

const std::string kRun = "/run/latest";

std::string save_on(int ranks, int version, io::FileSystem& files, const std::string& path = kRun) {
  return shared_error(
      ranks, [&](Channel& channel) { save_version(path, version, channel, {.files = &files}); });
}

/// A new save must work, and leave its manifest and two data files alone in the folder.
void expect_recovery(io::FileSystem& files, const std::string& path = kRun) {
  EXPECT_EQ(save_on(2, 9, files, path), "");
  EXPECT_EQ(load_version(path, files), 9);
  EXPECT_EQ(files.list(path).size(), 3);
}

TEST(Faults, AFailureAtAnyOperationLeavesTheOldOrTheNewCheckpoint) {
  for (const auto hook : {&MemoryFileSystem::before, &MemoryFileSystem::after}) {
    for (const bool for_good : {false, true}) {
      int failures = 0;
      for (int at = 0;; ++at) {
        SCOPED_TRACE(at);
        MemoryFileSystem files;
        ASSERT_EQ(save_on(3, 1, files), "");
        std::atomic<int> count = 0;
        files.*hook = [&](std::string_view, const std::string&) {
          if (const int n = count++; n == at || (for_good && n > at)) fail("Input/output error");
        };
        const std::string error = save_on(2, 2, files);
        files.*hook = {};
        if (count <= at) break;
        failures += error.empty() ? 0 : 1;
        EXPECT_THAT(error, AnyOf("", HasSubstr("Input/output error")));
        EXPECT_THAT(load_version(kRun, files), AnyOf(2, error.empty() ? 2 : 1));
        EXPECT_THAT(load_version(kRun, *files.after_power_loss(0)),
                    AnyOf(2, error.empty() ? 2 : 1));
        expect_recovery(files);
      }
      EXPECT_GT(failures, 20);
    }
  }
}

/// Every state in which a loss of power after any operation of a save could leave the disk.
std::vector<std::unique_ptr<MemoryFileSystem>> disks_during_a_save(MemoryFileSystem& files) {
  std::vector<std::unique_ptr<MemoryFileSystem>> disks;
  std::mutex mutex;
  files.after = [&](std::string_view, const std::string&) {
    const std::lock_guard lock(mutex);
    for (uint64_t survivors = 0; survivors < uint64_t{1} << files.unsynced_changes(); ++survivors) {
      disks.push_back(files.after_power_loss(survivors));
    }
  };
  EXPECT_EQ(save_on(2, 2, files), "");
  files.after = {};
  return disks;
}

TEST(Faults, LosingPowerAtAnyOperationLeavesTheOldOrTheNewCheckpoint) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on(3, 1, files), "");
  std::map<int, int> outcomes;
  for (const auto& disk : disks_during_a_save(files)) {
    ++outcomes[load_version(kRun, *disk)];
    expect_recovery(*disk);
  }
  EXPECT_GT(outcomes[1], 20);
  EXPECT_GT(outcomes[2], 20);
  EXPECT_EQ(load_version(kRun, *files.after_power_loss(0)), 2);
}

TEST(Faults, LosingPowerDuringAFirstSaveLeavesNoCheckpointOrAWholeOne) {
  MemoryFileSystem files;
  for (const auto& disk : disks_during_a_save(files)) {
    EXPECT_THAT(thrown_by([&] { load_version(kRun, *disk); }),
                AnyOf("", HasSubstr("there is no checkpoint")));
  }
  EXPECT_EQ(load_version(kRun, *files.after_power_loss(0)), 2);
}

TEST(Faults, LosingPowerWhileSavingOverAnotherFormatLeavesOneOfTheTwo) {
  MemoryFileSystem files;
  io::make_folders(files, kRun);
  const auto file = files.create(kRun + "/weights.safetensors");
  file->append(io::as_bytes(format::encode_safetensors_header({{{"w", DType::kInt8, {1}}}}) + "x"));
  file->sync_and_close();
  files.sync_folder(kRun);
  for (const auto& disk : disks_during_a_save(files)) {
    const auto source = store::open(kRun, *disk);
    source->verify({});
    EXPECT_EQ(source->tensors().size(), source->format_name() == "shardkit" ? 2 : 1);
  }
}

TEST(Faults, AnotherJobMayStepInAtAnyOperation) {
  for (const bool has_locks : {true, false}) {
    for (const bool other_saves : {true, false}) {
      for (int at = 0;; ++at) {
        SCOPED_TRACE(at);
        MemoryFileSystem files;
        files.has_locks = has_locks;
        ASSERT_EQ(save_on(2, 1, files), "");
        int count = 0;
        files.before = [&](std::string_view, const std::string&) {
          if (count++ != at) return;
          if (other_saves) {
            EXPECT_EQ(save_on(1, 3, files), "");
          } else {
            store::clear_leftovers(files, kRun);
          }
          EXPECT_GE(load_version(kRun, *files.after_power_loss(0)), other_saves ? 3 : 1);
        };
        const std::string error = save_on(1, 2, files);
        files.before = {};
        if (count <= at) break;
        EXPECT_TRUE(error.empty() || !has_locks) << error;
        EXPECT_THAT(load_version(kRun, files), AnyOf(error.empty() ? 2 : 0, other_saves     ? 3
                                                                            : error.empty() ? 2
                                                                                            : 1));
        expect_recovery(files);
      }
    }
  }
}

TEST(Faults, AFullDiskOnOneRankIsReportedOnAllAndLeavesNothingBehind) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on(3, 1, files), "");
  const std::vector<std::string> names = files.list(kRun);
  files.before = [](std::string_view operation, const std::string& path) {
    if (operation == "write" && path.ends_with("1.safetensors")) fail("No space left on device");
  };
  EXPECT_EQ(save_on(3, 2, files), "save: rank 1: No space left on device");
  EXPECT_EQ(files.list(kRun), names);
  EXPECT_EQ(load_version(kRun, files), 1);
}

TEST(Faults, HostsWithNoSharedFolderGetAnError) {
  std::array<MemoryFileSystem, 2> hosts;
  EXPECT_THAT(shared_error(2,
                           [&](Channel& channel) {
                             save_version(kRun, 1, channel, {.files = &hosts[channel.rank()]});
                           }),
              AllOf(HasSubstr("rank 1"), HasSubstr("hosts share")));
  EXPECT_TRUE(hosts[0].list(kRun).empty());

  for (MemoryFileSystem& host : hosts) ASSERT_EQ(save_on(1, 1, host), "");
  EXPECT_THAT(
      shared_error(2, [&](Channel& channel) { store::open(kRun, channel, hosts[channel.rank()]); }),
      HasSubstr("different checkpoints"));
}

TEST(Faults, NothingForeignIsDeletedOrReplaced) {
  MemoryFileSystem files;
  io::make_folders(files, kRun);
  const std::vector<std::string> foreign{
      "model.safetensors", "shardkit-0123456789abcdef-notes.safetensors",
      "shardkit-0123456789abcdef-00000.safetensors.bak", "shardkit-x"};
  for (const std::string& name : foreign) files.create(io::join_path(kRun, name));
  files.create(store::manifest_path(kRun))->append(io::as_bytes("{}"));
  EXPECT_THAT(save_on(2, 1, files), HasSubstr("was not written by shardkit"));
  store::remove_checkpoint(files, kRun);
  EXPECT_TRUE(files.remove(store::manifest_path(kRun)));

  for (const int version : {1, 2}) EXPECT_EQ(save_on(2, version, files), "");
  store::remove_checkpoint(files, kRun);
  EXPECT_THAT(files.list(kRun), testing::UnorderedElementsAreArray(foreign));
}

TEST(Damage, AFlippedBitInAnyByteIsFoundByALoadAndByVerify) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on(2, 1, files), "");
  for (const std::string& name : files.list(kRun)) {
    std::string& bytes = files.contents(io::join_path(kRun, name));
    const auto names_tensor =
        AnyOf(HasSubstr("\"weight\""), HasSubstr("\"bias\""), HasSubstr("manifest"));
    for (size_t at = 0; at < bytes.size(); ++at) {
      bytes[at] ^= static_cast<char>(1 << (at % 8));
      const std::string load_error = thrown_by([&] {
        const auto source = store::open(kRun, files);
        EXPECT_TRUE(holds_pattern(*source, 0, 1) && holds_pattern(*source, 1, 1001));
      });
      ASSERT_THAT(load_error, AllOf(HasSubstr(name), names_tensor)) << at;
      ASSERT_THAT(thrown_by([&] { store::open(kRun, files)->verify({}); }), HasSubstr(name)) << at;
      bytes[at] ^= static_cast<char>(1 << (at % 8));
    }
  }
}

TEST(Damage, IntactBlocksOfAnotherSaveDoNotPass) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on(1, 1, files, "/a"), "");
  ASSERT_EQ(save_on(1, 2, files, "/b"), "");
  const int64_t head_size = store::read_manifest(files, "/a").files.at(0).head_size;
  files.contents("/a/" + files.list("/a").back())
      .replace(head_size, std::string::npos, files.contents("/b/" + files.list("/b").back()),
               head_size);
  EXPECT_THAT(thrown_by([&] { load_version("/a", files); }), HasSubstr("is damaged"));
}

TEST(Damage, ABadFileIsNamedBeforeAnyRankWritesATarget) {
  for (const std::string_view reason : {"is missing", "cut short", "should have"}) {
    MemoryFileSystem files;
    ASSERT_EQ(save_on(2, 1, files), "");
    const std::string path = io::join_path(kRun, files.list(kRun).back());
    if (reason == "cut short") files.contents(path).pop_back();
    if (reason == "should have") files.contents(path).push_back('x');
    if (reason == "is missing") files.remove(path);

    std::vector<std::byte> target(5 * 30 * 4, std::byte{7});
    const std::string error = shared_error(2, [&](Channel& channel) {
      const layout::Box box = layout::chunk(layout::Box::whole({5, 30}), 0, 2, channel.rank());
      const store::ReadRequest request{0, box, &target[box.offsets[0] * 30 * 4]};
      read_together(*store::open(kRun, channel, files), {&request, 1}, channel);
    });
    EXPECT_THAT(error,
                AllOf(HasSubstr("load: rank 1: \"weight\""), HasSubstr(path), HasSubstr(reason)));
    EXPECT_EQ(std::ranges::count(target, std::byte{7}), target.size());
  }
}

TEST(Damage, ADamagedManifestCostsNoDataUntilItIsReplaced) {
  for (const size_t length : {0, 10, 100}) {
    MemoryFileSystem files;
    ASSERT_EQ(save_on(2, 1, files), "");
    files.contents(store::manifest_path(kRun)).resize(length);
    EXPECT_THAT(thrown_by([&] { store::open(kRun, files); }), HasSubstr("manifest.json"));
    EXPECT_NE(thrown_by([&] { store::clear_leftovers(files, kRun); }), "");
    EXPECT_EQ(files.list(kRun).size(), 3);
    expect_recovery(files);
  }
}

/// Runs `work` in a child process, which exits with 0 if it returns.
pid_t start_child(const std::function<void()>& work) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(thrown_by(work).empty() ? 0 : 1);
  if (child < 0) fail_errno("cannot fork");
  return child;
}

int wait_for_child(pid_t child) {
  int status = 0;
  EXPECT_EQ(::waitpid(child, &status, 0), child);
  return status;
}

TEST(RealDisk, TwoJobsKilledWhileOverwritingLeaveAWholeCheckpoint) {
  const ScratchFolder scratch;
  const std::string path = scratch.path() + "/résumé 1//latest/";
  io::FileSystem& files = io::posix_file_system();
  ASSERT_EQ(save_on(2, 1, files, path), "");
  for (int round = 0; round < 20; ++round) {
    const auto keep_saving = [&] {
      SoloChannel channel;
      for (int version = 2; version < 100'000; ++version) save_version(path, version, channel, {});
    };
    const std::array children{start_child(keep_saving), start_child(keep_saving)};
    for (const pid_t child : children) {
      ::usleep(round * 900);
      ::kill(child, SIGKILL);
      EXPECT_TRUE(WIFSIGNALED(wait_for_child(child))) << "a save failed beside the other job";
    }
    EXPECT_GE(load_version(path, files), 1);
  }
  expect_recovery(files, path);
}

TEST(RealDisk, AFileThatGrowsTooLargeGivesTheSystemsReason) {
  const ScratchFolder scratch;
  io::FileSystem& files = io::posix_file_system();
  ASSERT_EQ(save_on(2, 1, files, scratch.path()), "");
  const pid_t child = start_child([&] {
    const rlimit limit{500, 500};
    if (std::signal(SIGXFSZ, SIG_IGN) == SIG_ERR || ::setrlimit(RLIMIT_FSIZE, &limit) != 0)
      fail("no limit");
    const std::string error = save_on(1, 2, files, scratch.path());
    if (!error.ends_with(".safetensors\": File too large")) fail("the error is ", error);
  });
  EXPECT_EQ(wait_for_child(child), 0);
  EXPECT_EQ(load_version(scratch.path(), files), 1);
  EXPECT_EQ(files.list(scratch.path()).size(), 3);
}

TEST(RealDisk, BadPathsGiveClearErrors) {
  const ScratchFolder scratch;
  io::FileSystem& files = io::posix_file_system();
  const std::string file = scratch.path() + "/file";
  files.create(file);
  EXPECT_THAT(save_on(2, 1, files, file), HasSubstr("is a file, but a folder is needed"));
  EXPECT_THAT(save_on(2, 1, files, file + "/below"),
              HasSubstr("is a file, but a folder is needed"));
  EXPECT_THAT(save_on(2, 1, files, ""), HasSubstr("the path is empty"));
  EXPECT_THAT(save_on(2, 1, files, scratch.path() + '\0'), HasSubstr("holds a NUL"));
  EXPECT_THAT(thrown_by([&] { store::open(file + "2"); }), HasSubstr("does not exist"));

  const std::string link = scratch.path() + "/link";
  ASSERT_EQ(::symlink("nowhere", link.c_str()), 0);
  for (const char* rest : {"", "/", "/below"}) {
    EXPECT_THAT(save_on(2, 1, files, link + rest), HasSubstr("link to something that does not"));
  }
}

}  // namespace
}  // namespace shardkit::test
