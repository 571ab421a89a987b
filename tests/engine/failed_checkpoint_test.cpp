// What a load or a save that goes wrong leaves behind.
#include <sys/syscall.h>

#include <atomic>
#include <thread>

#include "checkpoint_fixture.h"

namespace {

std::atomic<int> next_sync_stalls_ms = 0;

}  // namespace

// It takes the place of the C library's in this program, to play a disk that stalls.
extern "C" int fsync(int descriptor) {
  std::this_thread::sleep_for(std::chrono::milliseconds(next_sync_stalls_ms.exchange(0)));
  return static_cast<int>(syscall(SYS_fsync, descriptor));
}

namespace shardkit::checkpoint {
namespace {

TEST_F(Checkpoint, DamageOnOneRankChangesNoRanksTensors) {
  Rows model(&mesh, 0.3, 20'000), other(&mesh, 0.9, 20'000), untouched(&mesh, 0.9, 20'000);
  save({{"model", model}}, path);
  on_rank_0([&] {
    fs::path last;
    for (const auto& file : fs::directory_iterator(path)) last = std::max(last, file.path());
    std::fstream(last).seekp(static_cast<int64_t>(fs::file_size(last) / 2)).write("damage", 6);
  });
  EXPECT_THAT([&] { load({{"model", other}}, path); }, throws_with("is damaged"));
  expect_same_weights(other, untouched);
}

/// Sums its count over the ranks when it is loaded, and may refuse the total.
struct Tally : Stateful {
  Tally(Mesh mesh, int count) : mesh(std::move(mesh)), count(count) {}
  State state() override { return {{"count", count}}; }
  void after_load() override {
    total = mesh.sum(at::full({}, count)).item<int>();
    if (total == refused) throw std::runtime_error("not this total");
  }

  Mesh mesh;
  int count;
  int total = 0;
  int refused = -1;
};

TEST_F(Checkpoint, RanksMayListTheirObjectsInAnyOrder) {
  Tally ones(mesh, 1), tens(mesh, 10);
  const State state = mesh.rank() % 2 == 0 ? State{{"ones", ones}, {"tens", tens}}
                                           : State{{"tens", tens}, {"ones", ones}};
  save(state, path, options);
  load(state, path, options);
  EXPECT_EQ(ones.total, mesh.size());
  EXPECT_EQ(tens.total, 10 * mesh.size());
}

TEST_F(Checkpoint, ALoadThatOneRanksObjectRefusesIsUndone) {
  Rows model(&mesh, 0.3), other(&mesh, 0.9), untouched(&mesh, 0.9);
  torch::optim::Adam optimizer(model.parameters(), 0.1), stepped(other.parameters(), 0.2),
      reference(untouched.parameters(), 0.2);
  model.train_with(optimizer, 3);
  other.train_with(stepped, 1);
  untouched.train_with(reference, 1);
  Tally saved(mesh, 1), picky(mesh, 2);
  save({{"model", model}, {"optimizer", optimizer}, {"tally", saved}, {"step", 3}}, path);

  if (mesh.rank() == mesh.size() - 1) picky.refused = mesh.size();
  int step = 1;
  const State state{{"model", other}, {"optimizer", stepped}, {"tally", picky}, {"step", step}};
  EXPECT_THAT([&] { load(state, path); }, throws_with("not this total"));
  EXPECT_EQ(step, 1);
  EXPECT_EQ(picky.total, 2 * mesh.size());
  other.train_with(stepped, 2);
  untouched.train_with(reference, 2);
  expect_same_weights(other, untouched);
}

TEST_F(Checkpoint, ADiskThatStallsPastTheTimeoutBreaksNothing) {
  if (mesh.size() != 2) GTEST_SKIP() << "it takes seconds, and one size is enough";
  const Mesh hasty = Mesh::from_environment({.timeout = std::chrono::seconds(2)});
  Rows model(&hasty, 0.3);
  for (const bool background : {false, true}) {
    Manager manager(concat(root, "/run", background), hasty, {.background = background});
    if (mesh.rank() == int{background}) next_sync_stalls_ms = 2500;
    for (const int step : {1, 2}) {
      manager.save({{"model", model}}, step);
      EXPECT_EQ(hasty.sum(at::ones({})).item<int>(), 2);
    }
    manager.wait();
    EXPECT_THAT(manager.steps(), ElementsAre(1, 2));
  }
}

TEST_F(Checkpoint, NoCallTakesAUrlForAFolder) {
  int step = 0;
  const std::string url = "gs://bucket/run";
  const auto refusal = throws_with(url, "is a URL");
  EXPECT_THAT([&] { save({{"step", step}}, url, options); }, refusal);
  EXPECT_THAT([&] { async_save({{"step", step}}, url, options); }, refusal);
  EXPECT_THAT([&] { load({{"step", step}}, url, options); }, refusal);
  EXPECT_THAT([&] { Manager(url, mesh); }, refusal);
  EXPECT_THAT([&] { convert(path, url); }, refusal);
}

}  // namespace
}  // namespace shardkit::checkpoint
