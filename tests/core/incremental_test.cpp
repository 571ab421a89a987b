// Steps that share files, and leaves that share a tensor.
#include <gmock/gmock.h>

#include <random>
#include <set>

#include "memory_file_system.h"
#include "memory_store.h"
#include "shardkit/store/folder.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using testing::HasSubstr;

using Seeds = std::vector<int>;

std::string step_folder(int step) {
  return concat("/run/step-", step);
}

/// A tensor for each seed, whose name and values follow from its position and the seed.
std::string save_on_base(io::FileSystem& files, int ranks, int step, const Seeds& seeds,
                         std::vector<std::string>* warnings = nullptr) {
  return shared_error(ranks, [&](Channel& channel) {
    RankState state;
    for (const int seed : seeds)
      state.set(concat("t", state.snapshot.tensors.size()), state.rows(seed, {5, 30}, channel));
    const store::SaveResult result =
        store::save(step_folder(step), state.snapshot, channel,
                    {.files = &files, .base = step == 0 ? "" : step_folder(step - 1)});
    if (warnings != nullptr && channel.rank() == 0) *warnings = result.warnings;
  });
}

bool step_holds(io::FileSystem& files, int step, const Seeds& seeds) {
  const auto source = store::open(step_folder(step), files);
  source->verify({});
  bool holds = source->tensors().size() == seeds.size();
  for (size_t i = 0; holds && i < seeds.size(); ++i) holds = holds_pattern(*source, i, seeds[i]);
  return holds;
}

/// Of the data files that `step` does not have under an earlier name.
int64_t new_bytes(MemoryFileSystem& files, int step) {
  std::set<const std::string*> earlier;
  for (const std::string& name : files.list(step_folder(step - 1)))
    earlier.insert(&files.contents(io::join_path(step_folder(step - 1), name)));
  const format::Manifest manifest = store::read_manifest(files, step_folder(step));
  int64_t bytes = 0;
  for (const auto& [number, record] : manifest.files) {
    if (!earlier.contains(
            &files.contents(store::data_file_path(step_folder(step), manifest.id, number))))
      bytes += record.size - record.head_size;
  }
  return bytes;
}

/// One tensor's bytes and checksums, from two ranks.
constexpr int64_t kOneTensor = 600 + (3 * 8);

TEST(Incremental, AStepWritesWhatChangedAndOutlivesTheOthers) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on_base(files, 2, 0, {1, 2, 3, 4}), "");
  for (int step = 1; step < 4; ++step) {
    ASSERT_EQ(save_on_base(files, 2, step, {1, 2, 10 + step, 4}), "");
    EXPECT_EQ(new_bytes(files, step), kOneTensor);
    store::remove_checkpoint(files, step_folder(step - 1));
    EXPECT_TRUE(step_holds(files, step, {1, 2, 10 + step, 4}));
  }
}

TEST(Incremental, AFileThatIsMostlyOutdatedIsWrittenOnceMore) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on_base(files, 2, 0, {1, 2, 3, 4}), "");
  ASSERT_EQ(save_on_base(files, 2, 1, {1, 5, 6, 7}), "");
  ASSERT_EQ(save_on_base(files, 2, 2, {1, 8, 9, 10}), "");
  EXPECT_EQ(new_bytes(files, 1), 4 * kOneTensor);
  EXPECT_EQ(new_bytes(files, 2), 3 * kOneTensor);
}

TEST(Incremental, AnySequenceOfChangesAndRanksLoads) {
  MemoryFileSystem disk;
  MemoryStore bucket;
  for (io::FileSystem* files : std::array<io::FileSystem*, 2>{&disk, &bucket.files}) {
    std::mt19937 random(1);
    Seeds seeds(14);
    int ranks = 2;
    for (int step = 0; step < 40; ++step) {
      if (random() % 16 == 0) ranks = 1 + static_cast<int>(random() % 3);
      if (random() % 8 == 0) seeds.resize(10 + (random() % 8));
      for (int changes = 1 << (random() % 3); changes-- > 0;) seeds[random() % seeds.size()] = step;
      ASSERT_EQ(save_on_base(*files, ranks, step, seeds), "");
      if (step > 0) store::remove_checkpoint(*files, step_folder(step - 1));
      ASSERT_TRUE(step_holds(*files, step, seeds)) << step;
      EXPECT_LE(files->list(step_folder(step)).size(), 1 + (10 * ranks));
    }
  }
}

TEST(Incremental, AFlippedBitInTheBaseIsNotInherited) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on_base(files, 1, 0, {1, 2}), "");
  for (const std::string& name : files.list(step_folder(0))) {
    std::string& bytes = files.contents(io::join_path(step_folder(0), name));
    for (size_t at = 0; at < bytes.size(); at += 7) {
      bytes[at] ^= 1;
      ASSERT_EQ(save_on_base(files, 1, 1, {1, 2}), "");
      ASSERT_TRUE(step_holds(files, 1, {1, 2})) << name << at;
      bytes[at] ^= 1;
    }
  }
}

TEST(Incremental, AFlippedBitInAnyByteThatAStepUsesIsFound) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on_base(files, 1, 0, {1, 2}), "");
  ASSERT_EQ(save_on_base(files, 1, 1, {1, 2, 3}), "");
  ASSERT_EQ(files.list(step_folder(1)).size(), 3);
  for (const std::string& name : files.list(step_folder(1))) {
    std::string& bytes = files.contents(io::join_path(step_folder(1), name));
    for (size_t at = 0; at < bytes.size(); ++at) {
      bytes[at] ^= static_cast<char>(1 << (at % 8));
      ASSERT_THAT(thrown_by([&] { store::open(step_folder(1), files)->verify({}); }),
                  HasSubstr(name))
          << at;
      ASSERT_THAT(thrown_by([&] {
                    const auto source = store::open(step_folder(1), files);
                    for (const size_t i : {0, 1, 2}) EXPECT_TRUE(holds_pattern(*source, i, i + 1));
                  }),
                  HasSubstr(name));
      bytes[at] ^= static_cast<char>(1 << (at % 8));
    }
  }
}

TEST(Incremental, LosingPowerAtAnyOperationLeavesTheBaseAndAWholeStepOrNone) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on_base(files, 1, 0, {1, 2, 3}), "");
  std::map<bool, int> outcomes;
  files.after = [&](std::string_view, const std::string&) {
    for (uint64_t survivors = 0; survivors < uint64_t{1} << files.unsynced_changes(); ++survivors) {
      const auto disk = files.after_power_loss(survivors);
      EXPECT_TRUE(step_holds(*disk, 0, {1, 2, 3}));
      const bool committed = store::has_manifest(*disk, step_folder(1));
      EXPECT_TRUE(!committed || step_holds(*disk, 1, {1, 2, 4}));
      ++outcomes[committed];
    }
  };
  ASSERT_EQ(save_on_base(files, 1, 1, {1, 2, 4}), "");
  files.after = {};
  EXPECT_EQ(outcomes.size(), 2);
  store::remove_checkpoint(files, step_folder(0));
  EXPECT_TRUE(step_holds(*files.after_power_loss(0), 1, {1, 2, 4}));
}

TEST(Incremental, WithoutLinksAllIsWrittenAndTheUserIsTold) {
  MemoryFileSystem files;
  ASSERT_EQ(save_on_base(files, 2, 0, {1, 2}), "");
  files.before = [](std::string_view operation, const std::string&) {
    if (operation == "link") fail_inconclusive("Operation not supported");
  };
  std::vector<std::string> warnings;
  ASSERT_EQ(save_on_base(files, 2, 1, {1, 2}, &warnings), "");
  EXPECT_THAT(warnings, testing::ElementsAre(HasSubstr("Operation not supported")));
  EXPECT_TRUE(step_holds(files, 1, {1, 2}));
}

TEST(Ties, LeavesShareATensorOnlyIfTheyDoOnEveryRank) {
  MemoryFileSystem files;
  ASSERT_EQ(shared_error(2,
                         [&](Channel& channel) {
                           RankState state;
                           const format::Value first = state.rows(1, {5, 3}, channel);
                           state.set("first", first);
                           state.set("tied", first);
                           state.set("here",
                                     channel.rank() == 0 ? first : state.rows(1, {5, 3}, channel));
                           state.set("other", state.rows(2, {5, 3}, channel));
                           store::save("/c", state.snapshot, channel, {.files = &files});
                         }),
            "");
  const auto source = store::open("/c", files);
  EXPECT_EQ(source->tensors().size(), 3);
  for (const auto& [key, seed] : {std::pair("first", 1), {"tied", 1}, {"here", 1}, {"other", 2}})
    EXPECT_TRUE(holds_pattern(*source, source->tree().as_dict().at(key).tensor_index(), seed))
        << key;
}

}  // namespace
}  // namespace shardkit::test
