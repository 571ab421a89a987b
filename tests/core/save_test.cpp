// What a save accepts and refuses, and that any layout loads as any other.
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "memory_file_system.h"
#include "shardkit/store/folder.h"
#include "store_fixtures.h"

namespace shardkit::test {
namespace {

using format::Dict;
using format::Value;
using layout::Box;
using layout::Shape;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Save : public testing::Test {
 protected:
  /// Saves what `fill` puts in each rank's state, and returns the error or "".
  std::string save(int ranks, const std::function<void(RankState&, const Channel&)>& fill) {
    results_.assign(ranks, {});
    caches_.resize(ranks);
    return shared_error(ranks, [&](Channel& channel) {
      RankState state;
      fill(state, channel);
      results_[channel.rank()] =
          store::save("/c", state.snapshot, channel,
                      {.plan_cache = &caches_[channel.rank()], .files = &files_});
    });
  }

  std::unique_ptr<store::Source> open() { return store::open("/c", files_); }

  std::vector<std::string> names() {
    const auto source = open();
    std::vector<std::string> names;
    for (const store::TensorInfo& tensor : source->tensors()) names.push_back(tensor.name);
    return names;
  }

  MemoryFileSystem files_;
  std::vector<store::SaveResult> results_;
  std::vector<store::PlanCache> caches_;
};

/// The boxes that each rank holds: a few cuts, plain or strided, each over some of the ranks,
/// with replicas in between. The ranks are sometimes shuffled, which leaves no pattern.
std::vector<std::vector<Box>> random_layout(std::mt19937& random, const Shape& shape, int ranks) {
  std::vector<std::vector<Box>> held{{Box::whole(shape)}};
  for (int left = ranks; left > 1;) {
    int parts = 2 + static_cast<int>(random() % (left - 1));
    while (left % parts != 0) ++parts;
    left /= parts;
    const size_t dim = random() % (shape.size() + 1);
    const int strides = random() % 4 == 0 ? 2 : 1;
    std::vector<std::vector<Box>> next;
    for (const std::vector<Box>& boxes : held) {
      for (int part = 0; part < parts; ++part) {
        next.emplace_back(dim == shape.size() ? boxes : std::vector<Box>());
        for (size_t i = 0; dim < shape.size() && i < boxes.size() * strides; ++i) {
          const Box stripe = layout::chunk(boxes[i / strides], dim, strides, i % strides);
          next.back().push_back(layout::chunk(stripe, dim, parts, part));
        }
      }
    }
    held = std::move(next);
  }
  if (random() % 4 == 0) std::ranges::shuffle(held, random);
  return held;
}

TEST_F(Save, AnyLayoutLoadsAsAnyOther) {
  constexpr int kTensors = 8;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const int savers = 1 + static_cast<int>(random() % 12);
    const int loaders = 1 + static_cast<int>(random() % 6);
    std::vector<store::TensorInfo> infos(kTensors);
    std::vector<std::vector<std::vector<Box>>> saved;
    std::vector<std::vector<std::vector<Box>>> wanted;
    for (store::TensorInfo& info : infos) {
      info.dtype = static_cast<DType>(random() % kDTypeCount);
      info.shape.resize(random() % 4);
      const int limit = std::array{1, 900, 40, 12}[info.shape.size()];
      for (int64_t& size : info.shape) size = static_cast<int64_t>(random() % limit);
      saved.push_back(random_layout(random, info.shape, savers));
      wanted.push_back(random_layout(random, info.shape, loaders));
    }
    ASSERT_EQ("", save(savers, [&](RankState& state, const Channel& channel) {
                for (int t = 0; t < kTensors; ++t) {
                  state.set(
                      t, state.tensor(t, infos[t].dtype, infos[t].shape, saved[t][channel.rank()]));
                }
              }));
    ASSERT_EQ("", shared_error(loaders, [&](Channel& channel) {
                const auto source = store::open("/c", channel, files_);
                std::deque<std::vector<std::byte>> targets;
                std::vector<store::ReadRequest> requests;
                for (size_t t = 0; t < kTensors; ++t) {
                  for (const Box& box : wanted[t][channel.rank()]) {
                    targets.emplace_back(box.numel() * dtype_size(infos[t].dtype));
                    requests.push_back({t, box, targets.back().data()});
                  }
                }
                read_together(*source, requests, channel);
                for (size_t i = 0; i < requests.size(); ++i) {
                  const size_t t = requests[i].tensor;
                  EXPECT_TRUE(targets[i] ==
                              pattern_bytes(t, infos[t].dtype, infos[t].shape, requests[i].box));
                }
                source->verify({.part = channel.rank(), .parts = channel.size()});
              }));
  }
}

TEST_F(Save, ReshardedRowsCostLittleMoreThanTheirBytes) {
  ASSERT_EQ("", save(2, [](RankState& state, const Channel& channel) {
              for (int t = 0; t < 4; ++t) state.set(t, state.rows(t, {301, 250}, channel));
            }));
  for (int rank = 0; rank < 7; ++rank) {
    files_.bytes_read = 0;
    const auto source = open();
    const Box box = layout::chunk(Box::whole({301, 250}), 0, 7, rank);
    for (size_t t = 0; t < 4; ++t) read_box(*source, t, box);
    EXPECT_GE(files_.bytes_read.load(), 4 * 4 * box.numel());
    EXPECT_LE(files_.bytes_read.load(), 1.1 * 4 * 4 * box.numel());
  }
}

TEST_F(Save, ColumnsOfALargePieceSpanManyBatches) {
  ASSERT_EQ("", save(1, [](RankState& state, const Channel&) {
              state.set("w", state.whole(1, {600, 301}));
            }));
  const Box box{{1, 100}, {598, 7}};
  EXPECT_TRUE(read_box(*open(), 0, box) == pattern_bytes(1, DType::kFloat32, {600, 301}, box));
}

TEST_F(Save, KeepsEntriesThatOnlySomeRanksHold) {
  ASSERT_EQ("", save(3, [](RankState& state, const Channel& channel) {
              Dict stage;
              stage.set(concat("layer", channel.rank()), state.whole(channel.rank(), {2}));
              if (channel.rank() == 2) stage.set(7, "last");
              state.set("stages", Value::list({stage}));
              state.set("empty", Dict());
            }));
  EXPECT_THAT(names(), ElementsAre("stages.0.layer0", "stages.0.layer1", "stages.0.layer2"));
  const auto source = open();
  for (size_t t = 0; t < 3; ++t) EXPECT_TRUE(holds_pattern(*source, t, t));
  EXPECT_THAT(to_string(source->tree(), 200), HasSubstr(R"(7: "last"}], "empty": {}})"));
}

TEST_F(Save, MatchesTensorsByKeyWhateverTheOrder) {
  ASSERT_EQ("", save(2, [](RankState& state, const Channel& channel) {
              for (const int key : {channel.rank(), 1 - channel.rank()}) {
                state.set(key, state.rows(key, {4, 2}, channel));
              }
              state.set("set", Value::set({channel.rank(), 1 - channel.rank()}));
            }));
  EXPECT_TRUE(holds_pattern(*open(), 0, 0));
  EXPECT_TRUE(holds_pattern(*open(), 1, 1));
}

TEST_F(Save, KeepsEachRanksOwnValue) {
  ASSERT_EQ("", save(3, [](RankState& state, const Channel& channel) {
              const int rank = channel.rank();
              state.set("rng",
                        Value::per_rank(rank, Value::tuple({rank, state.whole(rank, {rank + 1})})));
            }));
  EXPECT_THAT(names(), ElementsAre("rng.rank0.1", "rng.rank1.1", "rng.rank2.1"));
  const auto source = open();
  EXPECT_EQ(source->world_size(), 3);
  for (int rank = 0; rank < 3; ++rank) {
    const format::List& own = source->tree().as_dict().at("rng").by_rank().at(rank).items();
    EXPECT_EQ(own[0].as_int(), rank);
    EXPECT_TRUE(holds_pattern(*source, own[1].tensor_index(), rank));
  }
}

TEST_F(Save, RefusesWhatDiffersBetweenRanksAndLeavesTheOldCheckpoint) {
  ASSERT_EQ("", shared_error(2, [&](Channel& channel) {
              save_version("/c", 1, channel, {.files = &files_});
            }));
  files_.before = [](std::string_view operation, const std::string&) {
    ADD_FAILURE() << operation;
  };
  const std::vector<std::function<Value(RankState&, bool odd)>> cases{
      [](RankState&, bool odd) { return Value(odd ? 1 : 2); },
      [](RankState&, bool odd) { return Value(odd ? 0.0 : -0.0); },
      [](RankState&, bool odd) { return Value::list(format::List(odd ? 1 : 2)); },
      [](RankState& state, bool odd) { return odd ? Value() : state.whole(1, {2}); },
      [](RankState& state, bool odd) { return state.whole(1, {odd ? 2 : 3}); },
      [](RankState& state, bool odd) { return state.whole(odd ? 1 : 2, {2}); },
  };
  for (const auto& make : cases) {
    for (const int odd_rank : {0, 1, 4}) {
      EXPECT_THAT(save(5,
                       [&](RankState& state, const Channel& channel) {
                         Dict inner;
                         inner.set("b", make(state, channel.rank() == odd_rank));
                         state.set("a", inner);
                       }),
                  AllOf(HasSubstr("\"a.b\""), HasSubstr("PerRank")));
    }
  }
  files_.before = {};
  EXPECT_EQ(load_version("/c", files_), 1);
}

TEST_F(Save, NoticesReplicasWhoseShardsAreSwapped) {
  EXPECT_THAT(save(4,
                   [](RankState& state, const Channel& channel) {
                     const int rank = channel.rank();
                     state.set("w", state.whole(rank == 0 || rank == 3 ? 1 : 2, {2}));
                     state.snapshot.tensors[0].shape = {4};
                     state.snapshot.tensors[0].pieces[0].box.offsets = {2 * (rank % 2)};
                   }),
              HasSubstr("\"w\" has different values"));
}

TEST_F(Save, KeepsEachRanksBuffers) {
  ASSERT_EQ("", save(5, [](RankState& state, const Channel& channel) {
              const int rank = channel.rank();
              state.set("mean", state.whole(rank, {4}));
              state.set("cache", state.whole(rank, {(rank + 1) % 3, 2}));
              state.set("halves",
                        state.tensor(rank / 2, DType::kInt8, {6}, {{{3 * (rank % 2)}, {3}}}));
              state.set("mask", state.whole(9, {1000}));
              if (rank > 0) state.set("late", state.whole(rank, {}));
              for (store::LocalTensor& tensor : state.snapshot.tensors) tensor.may_differ = true;
            }));
  for (const int size : {5, 4}) {
    for (int rank = 0; rank < size; ++rank) {
      const auto source = open();
      source->show_buffers_of(rank, size);
      source->verify({});
      const int saver = size == 5 ? rank : 0;
      EXPECT_TRUE(holds_pattern(*source, 0, saver));
      EXPECT_EQ(source->tensors()[1].shape, layout::Shape({(saver + 1) % 3, 2}));
      EXPECT_TRUE(holds_pattern(*source, 1, saver));
      const Box half{{3 * (rank % 2)}, {3}};
      EXPECT_EQ(read_box(*source, 2, half), pattern_bytes(saver / 2, DType::kInt8, {6}, half));
      EXPECT_TRUE(holds_pattern(*source, 2, 0));
      EXPECT_TRUE(holds_pattern(*source, 3, 9));
      EXPECT_TRUE(holds_pattern(*source, 4, std::max(saver, 1)));
    }
  }
  int64_t bytes = 0;
  const auto source = open();
  for (const store::TensorInfo& tensor : source->tensors()) bytes += tensor.bytes();
  EXPECT_LT(bytes, 2 * 4000) << "a buffer that is equal on all ranks is stored once";
}

TEST_F(Save, RefusesBoxesThatDoNotCoverATensorExactly) {
  const auto save_with_second_box = [&](const Box& box) {
    return save(2, [&](RankState& state, const Channel& channel) {
      state.set("w",
                state.tensor(1, DType::kInt8, {8}, {channel.rank() == 0 ? Box{{0}, {4}} : box}));
    });
  };
  EXPECT_THAT(save_with_second_box({{4}, {3}}), AllOf(HasSubstr("\"w\""), HasSubstr("7 of the 8")));
  EXPECT_THAT(save_with_second_box({{3}, {4}}), HasSubstr("[0:4] and [3:7] overlap"));
  EXPECT_THAT(save_with_second_box({{4}, {5}}),
              HasSubstr("rank 1: \"w\": the box [4:9] lies outside"));
  EXPECT_FALSE(files_.status("/c"));
}

TEST_F(Save, ReplicasShareTheWriting) {
  ASSERT_EQ("", save(4, [](RankState& state, const Channel&) {
              for (int t = 0; t < 8; ++t) state.set(t, state.whole(t, {1000}));
            }));
  const uint64_t id = open()->identity();
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_NEAR(files_.contents(store::data_file_path("/c", id, rank)).size(), 8500, 500);
  }
}

TEST_F(Save, ReusesThePlanOnlyWhileEveryRanksLayoutStands) {
  const auto reused = [&](int seed, const std::string& key, bool extra) {
    EXPECT_EQ("", save(2, [&](RankState& state, const Channel& channel) {
                state.set("step", seed);
                state.set(key, state.rows(seed, {6, 2}, channel));
                if (extra && channel.rank() == 1) state.set("extra", state.whole(seed, {2}));
              }));
    EXPECT_EQ(names().front(), key);
    EXPECT_EQ(names().size(), extra ? 2 : 1);
    EXPECT_TRUE(holds_pattern(*open(), 0, seed));
    return results_[0].reused_plan;
  };
  EXPECT_FALSE(reused(1, "w", false));
  EXPECT_TRUE(reused(2, "w", false));
  EXPECT_FALSE(reused(3, "w", true));
  EXPECT_FALSE(reused(4, "v", true));
  caches_[1] = {};
  EXPECT_FALSE(reused(5, "v", true));
}

TEST_F(Save, AcceptsTheDeepestTreeThatItCanLoad) {
  const auto save_nested = [&](int depth) {
    return save(2, [&](RankState& state, const Channel& channel) {
      state.set("leaf", std::complex<double>(NAN, 1));
      state.set(channel.rank(), 1);
      for (int level = 1; level < depth; ++level) {
        state.snapshot.tree = Value::tuple({state.snapshot.tree});
      }
    });
  };
  ASSERT_EQ(save_nested(format::kMaxDepth), "");
  EXPECT_TRUE(open()->tree().is(Value::Kind::kTuple));
  EXPECT_THAT(save_nested(format::kMaxDepth + 1), HasSubstr("deeper than the limit of 100"));
}

TEST_F(Save, CopiesASourceThroughASmallBuffer) {
  // More than the buffer, in rows that do not end with blocks.
  const Shape shape{2100, 1001};
  std::vector<uint32_t> numbers(layout::numel(shape));
  std::iota(numbers.begin(), numbers.end(), 0);
  const io::Bytes bytes = std::as_bytes(std::span(numbers));
  ASSERT_EQ("", save(1, [&](RankState& state, const Channel&) {
              state.set("large", state.tensor(0, DType::kUInt32, shape, {}));
              state.snapshot.tensors[0].pieces = {{Box::whole(shape), bytes.data()}};
              state.set("small", Value::per_rank(0, state.whole(2, {})));
              state.set("empty", state.whole(3, {0, 2}));
            }));
  int64_t done = 0;
  store::save_copy("/copy", *open(),
                   {.max_file_bytes = 1000,
                    .progress = [&](int64_t so_far, int64_t) { done = so_far; },
                    .files = &files_});
  EXPECT_EQ(done, bytes.size() + 4);
  EXPECT_EQ(files_.list("/copy").size(), 3);
  const auto copy = store::open("/copy", files_);
  EXPECT_TRUE(copy->tree() == open()->tree());
  EXPECT_EQ(std::memcmp(read_box(*copy, 0, Box::whole(shape)).data(), bytes.data(), bytes.size()),
            0);
  EXPECT_TRUE(holds_pattern(*copy, 1, 2));
}

TEST_F(Save, ACopysFilesStayWithinTheLimitWithTheirHeadsAndChecksums) {
  ASSERT_EQ("", save(1, [](RankState& state, const Channel&) {
              for (int t = 0; t < 12; ++t) state.set(t, state.whole(t, {250}));
            }));
  for (int64_t limit = 2000; limit < 6000; limit += 50) {
    store::save_copy("/copy", *open(), {.max_file_bytes = limit, .files = &files_});
    for (const auto& [number, file] : store::read_manifest(files_, "/copy").files) {
      ASSERT_LE(file.size, limit);
    }
  }
}

TEST_F(Save, LoadsMoreFilesThanItKeepsOpen) {
  ASSERT_EQ("", save(70, [](RankState& state, const Channel& channel) {
              state.set("w", state.rows(1, {139, 2}, channel));
            }));
  EXPECT_EQ(store::read_manifest(files_, "/c").tensors[0].grids.size(), 2);
  EXPECT_EQ(open()->stored_boxes(0).size(), 70);
  EXPECT_TRUE(holds_pattern(*open(), 0, 1));
}

TEST_F(Save, RefusesAReadOutOfBounds) {
  ASSERT_EQ("", save(1, [](RankState& state, const Channel&) {
              state.set("w", state.whole(1, {4, 2}));
            }));
  EXPECT_THAT(thrown_by([&] { read_box(*open(), 0, {{3, 0}, {2, 2}}); }),
              HasSubstr("\"w\" is [4, 2] in \"/c\" and has no part [3:5, 0:2]"));
}

}  // namespace
}  // namespace shardkit::test
