#include <gmock/gmock.h>

#include <cstring>
#include <random>
#include <set>

#include "shardkit/layout/grid.h"
#include "store_fixtures.h"

namespace shardkit::layout {
namespace {

Box random_box_in(std::mt19937& random, const Shape& shape) {
  Box box = Box::whole(shape);
  for (size_t d = 0; d < shape.size(); ++d) {
    if (random() % 3 == 0) continue;
    box.offsets[d] = static_cast<int64_t>(random() % shape[d]);
    box.sizes[d] = 1 + static_cast<int64_t>(random() % (shape[d] - box.offsets[d]));
  }
  return box;
}

TEST(Chunk, CutsAsTorchDoes) {
  EXPECT_EQ(chunk(5, 4, 1), (Range{2, 2}));
  EXPECT_EQ(chunk(5, 4, 2), (Range{4, 1}));
  EXPECT_EQ(chunk(5, 4, 3), (Range{5, 0}));
  EXPECT_EQ(chunk(0, 2, 1), (Range{0, 0}));
}

TEST(Numel, RefusesNegativeAndOverflowingShapes) {
  EXPECT_EQ(numel({}), 1);
  EXPECT_EQ(numel({3, 0}), 0);
  EXPECT_THROW(numel({-1, -1}), Error);
  EXPECT_THROW(numel({0, INT64_MAX, 2}), Error);
  EXPECT_FALSE(fits({{INT64_MAX}, {INT64_MAX}}, {4}));
}

TEST(Runs, HoldTheSharedElementsAndNoOthers) {
  std::mt19937 random(1);
  const Shape shape{4, 3, 5};
  for (int round = 0; round < 200; ++round) {
    const Box from = random_box_in(random, shape);
    const Box to = random_box_in(random, shape);
    const auto source = test::pattern_bytes(1, DType::kInt64, shape, from);
    const auto wanted = test::pattern_bytes(1, DType::kInt64, shape, to);
    std::vector<int64_t> target(to.numel(), 0);
    if (const std::optional<Box> shared = intersect(from, to)) {
      for_each_run(*shared, from, to, [&](int64_t from_at, int64_t to_at, int64_t length) {
        std::memcpy(&target[to_at], &source[from_at * 8], length * 8);
      });
    }
    int64_t copied = 0;
    for (size_t i = 0; i < target.size(); ++i) {
      if (target[i] == 0) continue;
      ++copied;
      EXPECT_EQ(std::memcmp(&target[i], &wanted[i * 8], 8), 0);
    }
    EXPECT_EQ(copied, intersect(from, to).value_or(Box{{0}, {0}}).numel());
  }
}

TEST(Slabs, LaidEndToEndAreTheBox) {
  const Shape shape{4, 5, 6};
  const Box box{{1, 1, 1}, {3, 4, 5}};
  for (int64_t limit = 1; limit <= 61; ++limit) {
    std::vector<std::byte> joined;
    for (const Box& slab : split_into_slabs(box, limit)) {
      EXPECT_LE(slab.numel(), limit);
      std::ranges::copy(test::pattern_bytes(1, DType::kInt16, shape, slab),
                        std::back_inserter(joined));
    }
    EXPECT_TRUE(joined == test::pattern_bytes(1, DType::kInt16, shape, box));
  }
}

TEST(Cover, AnOverlapCannotMakeUpForAHole) {
  EXPECT_NO_THROW(check_cover({2, 2}, std::vector<Box>{{{0, 0}, {2, 1}}, {{0, 1}, {2, 1}}}));
  EXPECT_THROW(check_cover({2, 2}, std::vector<Box>{{{0, 0}, {2, 1}}, {{0, 0}, {1, 2}}}), Error);
  EXPECT_THROW(check_cover({}, {}), Error);
  EXPECT_THROW(check_cover({}, std::vector<Box>(2)), Error);
  EXPECT_NO_THROW(check_cover({0, 3}, {}));
}

std::multiset<std::string> cells_and_owners(const std::vector<Grid>& grids) {
  std::multiset<std::string> cells;
  for (const Grid& grid : grids) {
    grid.for_each_cell(grid.extent(), [&](int64_t cell, int64_t owner) {
      EXPECT_EQ(grid.find_cell(grid.cell_box(cell)), cell);
      EXPECT_EQ(grid.cell_owner(cell), owner);
      for (int64_t copy = 0; copy < grid.copies; ++copy) {
        cells.insert(concat(to_string(grid.cell_box(cell)), owner + (copy * grid.copy_step)));
      }
    });
  }
  return cells;
}

TEST(Coalesce, KeepsEveryCellAndOwner) {
  std::mt19937 random(2);
  for (int round = 0; round < 100; ++round) {
    std::vector<Grid> all;
    std::vector<Grid> joined;
    for (int i = 0; i < 24; ++i) {
      const auto draw = [&](int limit) { return static_cast<int64_t>(random() % limit); };
      all.push_back(Grid::of({{2 * draw(3), draw(3)}, {2, 1}}, draw(6)));
      joined.push_back(all.back());
      if (i % 4 == 3) coalesce(joined);
    }
    EXPECT_EQ(cells_and_owners(joined), cells_and_owners(all));
  }
}

TEST(Coalesce, DescribesAReplicatedMeshByOneRule) {
  std::vector<Grid> grids;
  grids.reserve(60);
  for (int64_t rank = 0; rank < 60; ++rank) {
    grids.push_back(Grid::of({{rank / 3 % 4 * 10, rank % 3 * 7}, {10, 7}}, rank));
  }
  coalesce(grids);
  EXPECT_THAT(grids, testing::ElementsAre(Grid{0, {{0, 10, 4, 3}, {0, 7, 3, 1}}, 5, 12}));
}

}  // namespace
}  // namespace shardkit::layout
