#include "shardkit/store/save_plan.h"

#include <algorithm>

#include "shardkit/base/checksum.h"
#include "shardkit/store/holdings.h"

namespace shardkit::store {
namespace {

using layout::Grid;

/// Grids that have the same cells, by ascending owner: alternatives for writing them.
using Replicas = std::span<const Grid>;

std::vector<Replicas> group_replicas(std::vector<Grid>& grids) {
  std::ranges::stable_sort(grids, [](const Grid& a, const Grid& b) {
    const auto order = layout::compare_cells(a, b);
    return std::is_eq(order) ? a.owner < b.owner : std::is_lt(order);
  });
  std::vector<Replicas> groups;
  for (auto first = grids.begin(); first != grids.end();) {
    const auto last = std::find_if(first, grids.end(), [&](const Grid& grid) {
      return std::is_neq(layout::compare_cells(grid, *first));
    });
    groups.emplace_back(first, last);
    first = last;
  }
  return groups;
}

void check_groups_cover(const layout::Shape& shape, std::span<const Replicas> groups) {
  std::vector<layout::Box> extents;
  for (const Replicas& group : groups) extents.push_back(group.front().extent());
  layout::check_cover(shape, extents);
}

std::vector<Grid> single_cells(std::span<const Grid> grids) {
  std::vector<Grid> cells;
  for (const Grid& grid : grids) {
    for (int64_t i = 0; i < grid.cell_count(); ++i) {
      Grid& cell = cells.emplace_back(Grid::of(grid.cell_box(i), grid.cell_owner(i)));
      cell.copies = grid.copies;
      cell.copy_step = grid.copy_step;
    }
  }
  return cells;
}

/// Groups that cover the tensor exactly. They point into `holding.grids`, which may be rewritten.
std::vector<Replicas> covering_groups(Holding& holding) {
  std::vector<Replicas> groups = group_replicas(holding.grids);
  try {
    check_groups_cover(holding.shape, groups);
  } catch (const Error&) {
    // Replicas of the same boxes may have been joined into grids in different ways.
    holding.grids = single_cells(holding.grids);
    groups = group_replicas(holding.grids);
    check_groups_cover(holding.shape, groups);
  }
  return groups;
}

int64_t count_copies(Replicas group) {
  int64_t copies = 0;
  for (const Grid& grid : group) copies += grid.copies;
  return copies;
}

Grid nth_copy(Replicas group, int64_t n) {
  n %= count_copies(group);
  while (n >= group.front().copies) {
    n -= group.front().copies;
    group = group.subspan(1);
  }
  return {.owner = group.front().owner + (n * group.front().copy_step), .axes = group.front().axes};
}

int64_t least_loaded_copy(Replicas group, std::span<const int64_t> loads) {
  int64_t best = 0;
  int64_t least = INT64_MAX;
  int64_t n = 0;
  for (const Grid& grid : group) {
    for (int64_t copy = 0; copy < grid.copies; ++copy, ++n) {
      const int64_t load = loads[grid.owner + (copy * grid.copy_step)];
      if (load < least) {
        least = load;
        best = n;
      }
    }
  }
  return best;
}

/// One choice serves all of a tensor's groups, which keeps the result regular. Only the owners of
/// first cells are charged: the other owners of a replica carry about the same.
std::vector<Grid> choose_writers(const Holding& holding, std::span<const Replicas> groups,
                                 std::span<int64_t> loads) {
  if (groups.empty()) return {};
  const Replicas first = groups.front();
  const int64_t n = holding.sameness == Sameness::kDifferent ? 0 : least_loaded_copy(first, loads);
  std::vector<Grid> grids;
  int64_t cells = 0;
  for (const Replicas& group : groups) {
    const Grid& grid = grids.emplace_back(nth_copy(group, n));
    cells += grid.cell_count();
    if (count_copies(group) > 1) {
      loads[grid.owner] += layout::numel(grid.cell_shape()) * dtype_size(holding.dtype);
    }
  }
  if (cells > format::kMaxCellsPerTensor) {
    fail("it has ", cells, " boxes; the limit is ", format::kMaxCellsPerTensor);
  }
  layout::coalesce(grids);
  return grids;
}

int64_t copies_of_box(std::span<const Grid> grids, const layout::Box& box) {
  int64_t copies = 0;
  for (const Grid& grid : grids) copies += grid.find_cell(box) ? grid.copies : 0;
  return copies;
}

/// The number of the cell that is `box`, if `rank` is to write it.
std::optional<int64_t> cell_to_write(const format::StoredTensor& stored, const layout::Box& box,
                                     int rank) {
  int64_t first = 0;
  for (const Grid& grid : stored.grids) {
    const std::optional<int64_t> cell = grid.find_cell(box);
    if (cell && grid.cell_owner(*cell) == rank) return first + *cell;
    first += grid.cell_count();
  }
  return std::nullopt;
}

void plan_own_pieces(SavePlan& plan, const Holding& holding, const LocalTensor& tensor, size_t leaf,
                     int rank) {
  // It lost to a lower rank's tensor of another form.
  if (tensor.dtype != holding.dtype || tensor.shape != holding.shape) return;
  for (size_t piece = 0; piece < tensor.pieces.size(); ++piece) {
    const layout::Box& box = tensor.pieces[piece].box;
    if (box.empty()) continue;
    const PiecePlace place{leaf, piece};
    const std::optional<int64_t> cell = cell_to_write(plan.tensors[holding.number], box, rank);
    const bool writes = cell && plan.writes.try_emplace({holding.number, *cell}, place).second;
    if (holding.sameness != Sameness::kUnchecked) continue;
    const int64_t copies = copies_of_box(holding.grids, box);
    if (copies > 1) plan.replica_checks.push_back({place, writes ? 1 - copies : 1});
  }
}

}  // namespace

SavePlan plan_save(std::string_view all_holdings, std::span<const std::string> names,
                   std::span<const Leaf> leaves, int rank, int world_size) {
  std::vector<Holding> holdings = decode_holdings(all_holdings);
  SavePlan plan{.tensors = std::vector<format::StoredTensor>(names.size()),
                .rank = rank,
                .world_size = world_size,
                .all_holdings_checksum = checksum(all_holdings)};

  // Largest first, so that the small tensors even out what is left.
  std::vector<std::pair<int64_t, int64_t>> order;
  for (const Holding& holding : holdings) {
    order.emplace_back(-layout::numel(holding.shape) * dtype_size(holding.dtype), holding.number);
  }
  std::ranges::sort(order);
  std::vector<int64_t> loads(world_size, 0);
  for (const auto& entry : order) {
    const int64_t number = entry.second;
    Holding& holding = holdings.at(number);
    blaming([&] { return quote(names[number]) + " cannot be put together from the ranks' shards"; },
            [&] {
              const std::vector<Replicas> groups = covering_groups(holding);
              plan.tensors[number] = {names[number], holding.dtype, holding.shape,
                                      choose_writers(holding, groups, loads)};
              plan.any_replica_checks |= holding.sameness == Sameness::kUnchecked &&
                                         std::ranges::any_of(groups, [](Replicas group) {
                                           return count_copies(group) > 1;
                                         });
            });
  }
  for (size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    plan_own_pieces(plan, holdings.at(leaves[leaf].number), *leaves[leaf].tensor, leaf, rank);
  }
  return plan;
}

}  // namespace shardkit::store
