#include <gtest/gtest.h>

#include <random>

#include "shardkit/schedule/budget.h"
#include "shardkit/schedule/pass.h"
#include "thread_channel.h"

namespace shardkit::schedule {
namespace {

struct Recorder final : Executor {
  int64_t bytes_of(uint32_t group) override { return group; }
  void send_gathers() override { started_when_sent.push_back(started.size()); }
  void start(size_t /*line*/, Op op) override { started.push_back(op); }
  void reach(size_t /*line*/, Op op, bool wanted) override {
    if (wanted) served.push_back(op);
    started_when_reached.push_back(started.size());
  }
  void wait_for_reductions() override { ++agreements; }

  std::vector<Op> started;
  std::vector<Op> served;
  std::vector<size_t> started_when_reached;
  std::vector<size_t> started_when_sent;
  int agreements = 0;
};

Recorder run_pass(Schedule& schedule, Channel& channel, const std::vector<Op>& needs,
                  int64_t bucket_bytes = 0) {
  Recorder recorder;
  Pass pass(schedule, {"test", Direction::kBackward, 1, bucket_bytes}, channel, recorder);
  for (const Op op : needs) pass.need(op);
  schedule = pass.finish({}).schedule;
  return recorder;
}

constexpr Op gather(uint32_t group) {
  return {Op::Kind::kGather, group};
}

constexpr Op reduce(uint32_t group) {
  return {Op::Kind::kReduce, group};
}

TEST(Schedule, ASteadyPassAgreesOnceAndGathersAhead) {
  SoloChannel channel;
  Schedule schedule;
  const std::vector<Op> needs = {gather(1), reduce(1), gather(0), reduce(0)};
  EXPECT_EQ(run_pass(schedule, channel, needs).agreements, 5);
  const Recorder steady = run_pass(schedule, channel, needs);
  EXPECT_EQ(steady.agreements, 1);
  EXPECT_EQ(steady.started, (std::vector{gather(1), gather(0), reduce(1), reduce(0)}));
  EXPECT_EQ(steady.started_when_reached[0], 2);
}

TEST(Schedule, SmallNeighboursShareABucket) {
  SoloChannel channel;
  Schedule schedule;
  const std::vector<Op> needs = {gather(1), gather(2), gather(3), gather(9), gather(4), gather(0)};
  run_pass(schedule, channel, needs, 6);
  const Recorder steady = run_pass(schedule, channel, needs, 6);
  EXPECT_EQ(steady.started_when_sent, (std::vector<size_t>{3, 4, 6}));
  EXPECT_EQ(steady.started_when_reached, (std::vector<size_t>{4, 4, 4, 6, 6, 6}));
}

TEST(Schedule, ABudgetGoesToTheMostCalledAndThenToTheLast) {
  const std::vector<Candidate> groups = {{10, 2, 0}, {3, 1, 1}, {10, 1, 2}, {10, 1, 3}};
  EXPECT_EQ(choose_kept(groups, 2), (std::vector{false, false, false, false}));
  EXPECT_EQ(choose_kept(groups, 10), (std::vector{true, false, false, false}));
  EXPECT_EQ(choose_kept(groups, 24), (std::vector{true, true, false, true}));
}

TEST(Schedule, WhatNobodyWantsLeavesTheSchedule) {
  SoloChannel channel;
  Schedule schedule;
  run_pass(schedule, channel, {gather(1), gather(0)});
  run_pass(schedule, channel, {gather(0)});
  EXPECT_EQ(schedule.lines.size(), 2);
  for (int i = 0; i < 4; ++i) run_pass(schedule, channel, {gather(0)});
  EXPECT_EQ(schedule.lines.size(), 1);
}

TEST(Schedule, RanksStartTheSameOpsWhateverEachNeeds) {
  constexpr int kRanks = 3;
  std::vector<std::vector<Op>> started(kRanks);
  const auto errors = test::errors_on_ranks(kRanks, [&](Channel& channel) {
    std::mt19937 random(channel.rank());
    Schedule schedule;
    for (int pass = 0; pass < 60; ++pass) {
      std::vector<Op> needs(random() % 7);
      for (Op& op : needs) op = random() % 2 == 0 ? gather(random() % 4) : reduce(random() % 4);
      const Recorder recorder = run_pass(schedule, channel, needs, /*bucket_bytes=*/pass % 5);
      EXPECT_EQ(recorder.served, needs);
      EXPECT_LE(schedule.lines.size(), 6 * kRanks);
      started[channel.rank()].insert(started[channel.rank()].end(), recorder.started.begin(),
                                     recorder.started.end());
    }
  });
  EXPECT_EQ(errors, std::vector<std::string>(kRanks));
  for (const auto& ops : started) EXPECT_EQ(ops, started[0]);
}

}  // namespace
}  // namespace shardkit::schedule
