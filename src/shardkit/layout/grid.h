#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "shardkit/layout/geometry.h"

namespace shardkit::layout {

/// `count` intervals of one `size`, end to end from `offset`. The owner rises by `step` from each
/// to the next; `step` is 0 exactly when `count` is 1.
struct Axis {
  int64_t offset = 0;
  int64_t size = 0;
  int64_t count = 1;
  int64_t step = 0;

  bool operator==(const Axis&) const = default;
};

/// Equal boxes, called cells, that tile a larger box, with a rule for who owns each. One or two
/// describe a tensor that is chunked over any number of ranks. Cells are numbered in row-major
/// order.
struct Grid {
  int64_t owner = 0;  ///< Of the first cell.
  std::vector<Axis> axes;
  /// Every cell is held this many times, by owners that are `copy_step` apart.
  int64_t copies = 1;
  int64_t copy_step = 0;

  /// One cell, which must not be empty.
  static Grid of(const Box& box, int64_t owner);

  /// The box that the cells tile.
  [[nodiscard]] Box extent() const;
  [[nodiscard]] int64_t cell_count() const;
  [[nodiscard]] Shape cell_shape() const;
  [[nodiscard]] Box cell_box(int64_t cell) const;
  [[nodiscard]] int64_t cell_owner(int64_t cell) const;

  /// The cell that is exactly `box`, if there is one.
  [[nodiscard]] std::optional<int64_t> find_cell(const Box& box) const;

  /// Visits the cells that meet `box` in ascending order, at no cost for those that do not.
  void for_each_cell(const Box& box,
                     const std::function<void(int64_t cell, int64_t owner)>& visit) const;

  bool operator==(const Grid&) const = default;
};

/// Orders grids by their cells alone, whoever owns them.
std::strong_ordering compare_cells(const Grid& a, const Grid& b);

/// Joins grids of one tensor wherever one rule describes two. The cells and their owners stay the
/// same, so a layout with no pattern is left as it is.
void coalesce(std::vector<Grid>& grids);

}  // namespace shardkit::layout
