#include "shardkit/store/steps.h"

#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>
#include <thread>

#include "memory_file_system.h"
#include "shardkit/base/interrupt.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/step_keeper.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// As a job that has just started does it.
std::vector<int64_t> prune_run(io::FileSystem& files, const store::Retention& retention,
                               int64_t latest, const std::string& root = "/run") {
  SoloChannel channel;
  return store::StepKeeper(root, retention, {}, files).prune(latest, channel).deleted;
}

class Steps : public testing::Test {
 protected:
  void save(int step, std::map<std::string, double> metrics = {}) {
    EXPECT_EQ("", shared_error(2, [&](Channel& channel) {
                save_version(steps_.path(step), step, channel,
                             {.metrics = metrics, .files = &files_});
              }));
  }

  void damage_data(int step) {
    files_.contents(io::join_path(steps_.path(step), files_.list(steps_.path(step)).back()))
        .back() ^= 1;
  }

  std::optional<int64_t> best(const std::string& metric, bool higher_is_better) {
    return store::StepKeeper("/run", {.metric = metric, .higher_is_better = higher_is_better}, {},
                             files_)
        .best();
  }

  /// All that a manager does for one save.
  void save_with(store::StepKeeper& keeper, int step,
                 const std::map<std::string, double>& metrics = {}) {
    SoloChannel channel;
    save_version(steps_.path(step), step, channel, {.metrics = metrics, .files = &files_});
    keeper.adopt(step, metrics, channel);
    keeper.prune(step, channel);
  }

  MemoryFileSystem files_;
  store::StepFolders steps_{"/run", files_};
};

TEST_F(Steps, ListsCommittedStepsNewestFirst) {
  EXPECT_TRUE(steps_.committed().empty());
  for (const int step : {9, 100, 0}) save(step);
  for (const char* name : {"step-5", "step-007", "step-9x", "step--1", "logs"}) {
    files_.make_folder(io::join_path("/run", name));
  }
  files_.create("/run/step-6");
  EXPECT_THAT(steps_.committed(), ElementsAre(100, 9, 0));
}

TEST_F(Steps, KeepsTheLastAndTheBest) {
  int step = 0;
  for (const double loss : {double{NAN}, 3.0, 1.0, 9.0, 2.0, 5.0, 4.0})
    save(step++, {{"loss", loss}});
  EXPECT_EQ(best("loss", false), 2);
  EXPECT_EQ(best("loss", true), 3);
  EXPECT_EQ(best("accuracy", true), std::nullopt);
  EXPECT_THAT(prune_run(files_, {.keep_last = 2, .keep_best = 1, .metric = "loss"}, 6),
              ElementsAre(4, 3, 1, 0));
  EXPECT_THAT(files_.list("/run"), ElementsAre("step-2", "step-5", "step-6"));
  EXPECT_THAT(thrown_by([&] { prune_run(files_, {.keep_last = 0}, 6); }), HasSubstr("keep_last"));
}

TEST_F(Steps, DamagedStepsDoNotPushOutIntactOnes) {
  for (const int step : {1, 2, 3, 4, 9}) save(step);
  damage_data(9);
  files_.contents(store::manifest_path(steps_.path(3))).back() ^= 1;
  EXPECT_THAT(prune_run(files_, {.keep_last = 2}, 4), ElementsAre(1));
}

TEST_F(Steps, DamageThatNoResumeHasSeenCostsNoIntactStep) {
  for (const int damaged : {2, 4, 5}) {
    store::StepKeeper keeper("/run", {.keep_last = 3, .keep_best = 1, .metric = "loss"}, {},
                             files_);
    for (const auto& [step, loss] : {std::pair{1, 2}, {2, 1}, {3, 5}, {4, 5}, {5, 5}}) {
      steps_.take_back(step);
      save(step, {{"loss", loss}});
    }
    damage_data(damaged);
    save_with(keeper, 6, {{"loss", 5}});
    const std::map<int, std::vector<int64_t>> expected{
        {2, {6, 5, 4, 1}}, {4, {6, 5, 3, 2}}, {5, {6, 4, 3, 2}}};
    EXPECT_EQ(keeper.steps(), expected.at(damaged));
    EXPECT_TRUE(store::has_manifest(files_, steps_.path(damaged)));
  }
}

TEST_F(Steps, AStepThatOnceVerifiedIsReadAgainOnlyIfItsFilesChange) {
  store::StepKeeper keeper("/run", {.keep_last = 1, .keep_best = 1, .metric = "loss"}, {}, files_);
  for (const int step : {1, 2, 3}) save_with(keeper, step, {{"loss", step}});
  files_.before = [&](std::string_view operation, const std::string& path) {
    EXPECT_FALSE(operation == "open" && path.starts_with(steps_.path(1)));
  };
  save_with(keeper, 4, {{"loss", 4}});
  files_.before = {};
  damage_data(1);
  save_with(keeper, 5, {{"loss", 5}});
  EXPECT_THAT(keeper.steps(), ElementsAre(5, 4));
}

TEST_F(Steps, ASaveTakesTheSameOperationsHoweverManyStepsAreKept) {
  const auto operations = [&](int kept) {
    for (const int64_t step : steps_.committed())
      store::remove_checkpoint(files_, steps_.path(step));
    for (int step = 1; step <= kept; ++step) save(step, {{"loss", -step}});
    store::StepKeeper keeper("/run", {.keep_last = kept, .keep_best = kept, .metric = "loss"}, {},
                             files_);
    keeper.read_ahead();
    int count = 0;
    files_.before = [&](std::string_view, const std::string&) { ++count; };
    for (const int step : {kept + 1, kept + 2}) save_with(keeper, step, {{"loss", -step}});
    files_.before = {};
    EXPECT_EQ(std::ssize(keeper.steps()), kept);
    return count;
  };
  EXPECT_EQ(operations(4), operations(40));
}

TEST_F(Steps, LosingPowerWhileARunStartsAgainResumesTheOldRunOrTheNew) {
  for (const int step : {8, 9}) save(step);
  store::StepKeeper keeper("/run", {.keep_last = 1}, {}, files_);
  SoloChannel channel;
  const auto resumed = [&](uint64_t survivors) {
    const auto disk = files_.after_power_loss(survivors);
    return store::StepFolders("/run", *disk).newest_intact(channel).step;
  };
  files_.after = [&](std::string_view, const std::string&) {
    for (uint64_t survivors = 0; survivors < uint64_t{1} << files_.unsynced_changes(); ++survivors)
      EXPECT_THAT(resumed(survivors), testing::AnyOf(9, 1));
  };
  save_with(keeper, 1);
  files_.after = {};
  EXPECT_EQ(resumed(0), 1);
  for (const int step : {8, 10}) {
    save_with(keeper, step);
    EXPECT_EQ(resumed(0), step);
  }
  EXPECT_THAT(files_.list("/run"), ElementsAre("step-10", "step-9", "step-9.abandoned"));
}

void commit_again(io::FileSystem& files) {
  SoloChannel channel;
  save_version("/step", 2, channel, {.files = &files});
}

void delete_step(io::FileSystem& files) {
  store::remove_checkpoint(files, "/step");
}

/// Runs `intruder` before each operation of `work` in turn, on a step that was saved once.
void expect_no_unused_files(void (*work)(io::FileSystem&), void (*intruder)(io::FileSystem&)) {
  for (int at = 0;; ++at) {
    SCOPED_TRACE(at);
    MemoryFileSystem files;
    SoloChannel channel;
    save_version("/step", 1, channel, {.files = &files});
    int count = 0;
    files.before = [&](std::string_view, const std::string&) {
      if (count++ == at) intruder(files);
    };
    work(files);
    files.before = {};
    if (count <= at) break;
    EXPECT_TRUE(files.list("/step").empty() || load_version("/step", files) == 2);
    EXPECT_THAT(files.list("/step").size(), testing::AnyOf(0, 2));
  }
}

TEST_F(Steps, ACommitAtAnyOperationOfADeletionLeavesNoUnusedFiles) {
  expect_no_unused_files(delete_step, commit_again);
}

TEST_F(Steps, ADeletionAtAnyOperationOfACommitLeavesNoUnusedFiles) {
  expect_no_unused_files(commit_again, delete_step);
}

TEST_F(Steps, AStepLinkedFromAnotherRunIsNeverDeleted) {
  const ScratchFolder scratch;
  const store::StepFolders steps(scratch.path());
  SoloChannel channel;
  save_version(scratch.path() + "/other", 1, channel, {});
  std::filesystem::create_directory_symlink("other", steps.path(1));
  for (const int step : {2, 3}) save_version(steps.path(step), step, channel, {});
  EXPECT_THAT(prune_run(io::posix_file_system(), {.keep_last = 1}, 3, scratch.path()),
              ElementsAre(2));
  EXPECT_EQ(load_version(steps.path(1), io::posix_file_system()), 1);
}

TEST_F(Steps, ALinkedStepCannotBeSaved) {
  const ScratchFolder scratch;
  const store::StepFolders steps(scratch.path());
  std::filesystem::create_directory(steps.path(1));
  std::filesystem::create_directory_symlink("step-1", steps.path(2));
  std::filesystem::create_directory_symlink("nowhere", steps.path(3));
  for (const int step : {1, 4}) EXPECT_EQ(steps.path_to_save(step), steps.path(step));
  for (const int step : {2, 3}) {
    EXPECT_THAT(thrown_by([&] { static_cast<void>(steps.path_to_save(step)); }),
                HasSubstr("is a symbolic link"));
  }
}

TEST_F(Steps, LosingPowerWhilePruningLeavesEachStepWholeOrGone) {
  for (const int step : {1, 2, 3}) save(step);
  files_.after = [&](std::string_view, const std::string&) {
    for (uint64_t survivors = 0; survivors < uint64_t{1} << files_.unsynced_changes();
         ++survivors) {
      const auto disk = files_.after_power_loss(survivors);
      const store::StepFolders steps("/run", *disk);
      steps.clear_interrupted();
      EXPECT_EQ(disk->list("/run").size(), steps.committed().size());
      EXPECT_EQ(steps.committed().at(0), 3);
      for (const int64_t step : steps.committed())
        EXPECT_EQ(load_version(steps.path(step), *disk), step);
    }
  };
  EXPECT_THAT(prune_run(files_, {.keep_last = 1}, 3), ElementsAre(2, 1));
}

TEST_F(Steps, AnotherJobMayPruneAndClearAtAnyOperation) {
  for (int at = 0;; ++at) {
    SCOPED_TRACE(at);
    MemoryFileSystem files;
    const store::StepFolders steps("/run", files);
    SoloChannel channel;
    save_version(steps.path(1), 1, channel, {.files = &files});
    int count = 0;
    files.before = [&](std::string_view, const std::string&) {
      if (count++ != at) return;
      steps.clear_interrupted();
      prune_run(files, {.keep_last = 1}, 2);
      const auto disk = files.after_power_loss(0);
      EXPECT_GE(
          load_version(steps.path(store::StepFolders("/run", *disk).committed().at(0)), *disk), 1);
    };
    save_version(steps.path(2), 2, channel, {.files = &files});
    prune_run(files, {.keep_last = 1}, 2);
    files.before = {};
    EXPECT_THAT(files.list("/run"), ElementsAre("step-2"));
    EXPECT_EQ(load_version(steps.path(2), files), 2);
    if (count <= at) break;
  }
}

TEST_F(Steps, ResumesFromTheNewestStepThatVerifies) {
  for (const int step : {1, 2, 3, 4}) save(step);
  damage_data(3);
  files_.remove(store::manifest_path(steps_.path(4)));
  EXPECT_EQ("", shared_error(3, [&](Channel& channel) {
              const store::NewestStep newest = steps_.newest_intact(channel);
              ASSERT_EQ(newest.step, 2);
              EXPECT_TRUE(holds_pattern(*newest.source, 0, 2));
              ASSERT_EQ(newest.passed_over.size(), 2);
              EXPECT_THAT(newest.passed_over[0].reason, HasSubstr("interrupted"));
              EXPECT_EQ(newest.passed_over[1].step, 3);
              EXPECT_THAT(newest.passed_over[1].reason, HasSubstr("is damaged"));
            }));
}

TEST_F(Steps, AFailedReadAtAnyOperationPassesOverNothing) {
  SoloChannel solo;
  EXPECT_EQ(steps_.newest_intact(solo).step, std::nullopt);
  for (const int step : {1, 2}) save(step);
  for (int at = 0;; ++at) {
    std::atomic<int> count = 0;
    files_.before = [&](std::string_view, const std::string&) {
      if (count++ == at) fail_inconclusive("Input/output error");
    };
    const std::string error = shared_error(
        2, [&](Channel& channel) { EXPECT_EQ(steps_.newest_intact(channel).step, 2); });
    if (count <= at) break;
    EXPECT_THAT(error, HasSubstr("Input/output error")) << at;
  }
}

TEST_F(Steps, AStepThatOnlySomeHostsCanOpenIsNotPassedOver) {
  for (const int step : {1, 2}) save(step);
  const auto stale = files_.after_power_loss(0);
  stale->remove(store::manifest_path(steps_.path(2)));
  const auto resume = [&](Channel& channel) {
    store::StepFolders("/run", channel.rank() == 0 ? files_ : *stale).newest_intact(channel);
  };
  EXPECT_THAT(shared_error(2, resume), HasSubstr("the ranks found different things"));
}

TEST_F(Steps, AManifestThatCannotBeReadDoesNotChangeTheBestStep) {
  for (const int step : {1, 2}) save(step, {{"loss", step}});
  int opened = 0;
  files_.before = [&](std::string_view operation, const std::string& path) {
    const bool is_best = operation == "open" && path == store::manifest_path(steps_.path(1));
    if (is_best && ++opened == 2) fail_inconclusive("Input/output error");
  };
  EXPECT_THROW(static_cast<void>(best("loss", false)), InconclusiveError);
}

TEST_F(Steps, ANewerVersionIsNeitherPassedOverNorReplacedNorDeleted) {
  for (const int step : {1, 2, 3}) save(step);
  const std::string newer = R"({"format":"shardkit","sha256":"00",)"
                            "\n"
                            R"("version":3,"more":1})";
  for (const int step : {1, 3}) files_.contents(store::manifest_path(steps_.path(step))) = newer;
  const auto advice =
      HasSubstr("version 3 and this release reads up to version 2; upgrade shardkit");
  EXPECT_THAT(shared_error(2, [&](Channel& channel) { steps_.newest_intact(channel); }), advice);
  EXPECT_THAT(shared_error(2,
                           [&](Channel& channel) {
                             save_version(steps_.path(3), 3, channel, {.files = &files_});
                           }),
              advice);
  EXPECT_TRUE(prune_run(files_, {.keep_last = 1}, 3).empty());
  steps_.clear_interrupted();
  for (const int step : {1, 3}) {
    EXPECT_EQ(files_.list(steps_.path(step)).size(), 3);
    EXPECT_EQ(files_.contents(store::manifest_path(steps_.path(step))), newer);
  }
}

TEST_F(Steps, ACopyThatStillLacksItsManifestIsLeftAlone) {
  for (const int step : {1, 2}) save(step);
  const std::string manifest = store::manifest_path(steps_.path(1));
  files_.rename(manifest, "/in-transit");
  files_.create(store::claim_path(steps_.path(1), 7));
  files_.create(store::data_file_path(steps_.path(1), 7, 0));
  steps_.clear_interrupted();
  prune_run(files_, {.keep_last = 1}, 2);
  files_.rename("/in-transit", manifest);
  EXPECT_EQ(files_.list(steps_.path(1)).size(), 3);
  EXPECT_EQ(load_version(steps_.path(1), files_), 1);
}

/// Calls `check` with every disk that losing power after an operation of `work` could leave.
void on_each_power_loss(MemoryFileSystem& files, const std::function<void()>& work,
                        const std::function<void(MemoryFileSystem&)>& check) {
  files.after = [&](std::string_view, const std::string&) {
    for (uint64_t survivors = 0; survivors < uint64_t{1} << files.unsynced_changes(); ++survivors) {
      check(*files.after_power_loss(survivors));
    }
  };
  work();
  files.after = {};
}

void expect_only_whole_steps_after_clearing(MemoryFileSystem& disk) {
  const store::StepFolders steps("/run", disk);
  steps.clear_interrupted();
  EXPECT_EQ(disk.list("/run").size(), steps.committed().size());
  for (const int64_t step : steps.committed())
    EXPECT_EQ(load_version(steps.path(step), disk), step);
}

TEST_F(Steps, AnInterruptedFirstSaveIsClearedEvenIfTheClearingIsInterrupted) {
  SoloChannel channel;
  const auto clear_twice = [](MemoryFileSystem& disk) {
    on_each_power_loss(
        disk, [&] { store::StepFolders("/run", disk).clear_interrupted(); },
        expect_only_whole_steps_after_clearing);
  };
  on_each_power_loss(
      files_, [&] { save_version(steps_.path(1), 1, channel, {.files = &files_}); }, clear_twice);
}

TEST_F(Steps, PruningAlsoDeletesWhatAStepReplaced) {
  for (const int step : {1, 2}) save(step);
  files_.create(store::data_file_path(steps_.path(1), 7, 0));
  files_.sync_folder(steps_.path(1));
  on_each_power_loss(
      files_, [&] { prune_run(files_, {.keep_last = 1}, 2); },
      expect_only_whole_steps_after_clearing);
  EXPECT_THAT(files_.list("/run"), ElementsAre("step-2"));
}

TEST_F(Steps, AnInterruptStopsTheReadingAndPassesOverNothing) {
  for (const int step : {1, 2}) save(step);
  std::this_thread::sleep_for(kPollInterval);
  set_interrupt_check([] { throw std::logic_error("Ctrl-C"); });
  SoloChannel channel;
  EXPECT_THAT([&] { steps_.newest_intact(channel); }, testing::Throws<std::logic_error>());
  set_interrupt_check(nullptr);
}

TEST_F(Steps, ClearingUpBesideADeletionThatDiesKeepsItsTombstone) {
  save(1);
  const std::string manifest = store::manifest_path(steps_.path(1));
  std::string tombstone =
      store::claim_path(steps_.path(1), store::read_manifest(files_, steps_.path(1)).id);
  tombstone.replace(tombstone.rfind('.'), std::string::npos, ".deleted");
  files_.after = [&](std::string_view operation, const std::string& path) {
    if (operation == "read" && path == manifest) files_.rename(manifest, tombstone);
  };
  store::clear_leftovers(files_, steps_.path(1));
  files_.after = {};
  steps_.clear_interrupted();
  EXPECT_TRUE(files_.list("/run").empty());
}

}  // namespace
}  // namespace shardkit::test
