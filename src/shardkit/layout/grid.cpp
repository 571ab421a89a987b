#include "shardkit/layout/grid.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace shardkit::layout {
namespace {

/// Two grids can be joined along `dim` only if they are equal by this order.
std::strong_ordering compare_across(const Grid& a, const Grid& b, size_t dim) {
  for (size_t d = 0; d < a.axes.size(); ++d) {
    const Axis& x = a.axes[d];
    const Axis& y = b.axes[d];
    const auto order = d == dim ? x.size <=> y.size
                                : std::tie(x.offset, x.size, x.count, x.step) <=>
                                      std::tie(y.offset, y.size, y.count, y.step);
    if (std::is_neq(order)) return order;
  }
  if (dim == a.axes.size()) return std::strong_ordering::equal;
  return std::tie(a.copies, a.copy_step) <=> std::tie(b.copies, b.copy_step);
}

/// Extends a progression of owners by another that starts `distance` after it, if it continues it.
bool extend_progression(int64_t& count, int64_t& step, int64_t distance, int64_t next_count,
                        int64_t next_step) {
  const int64_t joined_step = count == 1 ? distance : step;
  if (joined_step <= 0 || distance != count * joined_step) return false;
  if (next_count > 1 && next_step != joined_step) return false;
  count += next_count;
  step = joined_step;
  return true;
}

/// Joins along a dimension or, when `dim` is one past the last, into copies.
void coalesce_along(std::vector<Grid>& grids, size_t dim) {
  std::ranges::stable_sort(grids, [dim](const Grid& a, const Grid& b) {
    const auto order = compare_across(a, b, dim);
    return std::is_eq(order) ? a.owner < b.owner : std::is_lt(order);
  });
  const bool copies = dim == grids.front().axes.size();
  std::vector<Grid> joined;
  std::map<int64_t, size_t> latest_ending_at;
  for (Grid& next : grids) {
    if (!joined.empty() && std::is_neq(compare_across(joined.back(), next, dim))) {
      latest_ending_at.clear();
    }
    const Axis axis = copies ? Axis{0, 0, next.copies, next.copy_step} : next.axes[dim];
    size_t into = joined.size();
    if (const auto found = latest_ending_at.find(axis.offset); found != latest_ending_at.end()) {
      Grid& grid = joined[found->second];
      if (extend_progression(copies ? grid.copies : grid.axes[dim].count,
                             copies ? grid.copy_step : grid.axes[dim].step, next.owner - grid.owner,
                             axis.count, axis.step)) {
        into = found->second;
        latest_ending_at.erase(found);
      }
    }
    if (into == joined.size()) joined.push_back(std::move(next));
    latest_ending_at[axis.offset + (axis.size * axis.count)] = into;
  }
  grids = std::move(joined);
}

void visit_cells(const Grid& grid, const Box& box, size_t dim, int64_t cell, int64_t owner,
                 const std::function<void(int64_t, int64_t)>& visit) {
  if (dim == grid.axes.size()) {
    visit(cell, owner);
    return;
  }
  const Axis& axis = grid.axes[dim];
  const int64_t begin = std::max<int64_t>(box.offsets[dim] - axis.offset, 0);
  const int64_t end =
      std::min(box.offsets[dim] + box.sizes[dim] - axis.offset, axis.size * axis.count);
  if (begin >= end) return;
  for (int64_t i = begin / axis.size; i * axis.size < end; ++i) {
    visit_cells(grid, box, dim + 1, (cell * axis.count) + i, owner + (i * axis.step), visit);
  }
}

}  // namespace

Grid Grid::of(const Box& box, int64_t owner) {
  Grid grid{.owner = owner, .axes = std::vector<Axis>(box.sizes.size())};
  for (size_t d = 0; d < box.sizes.size(); ++d) grid.axes[d] = {box.offsets[d], box.sizes[d]};
  return grid;
}

Box Grid::extent() const {
  Box box = cell_box(0);
  for (size_t d = 0; d < axes.size(); ++d) box.sizes[d] *= axes[d].count;
  return box;
}

int64_t Grid::cell_count() const {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.count;
  return count;
}

Shape Grid::cell_shape() const {
  Shape shape(axes.size());
  std::ranges::transform(axes, shape.begin(), &Axis::size);
  return shape;
}

Box Grid::cell_box(int64_t cell) const {
  Box box{Shape(axes.size()), cell_shape()};
  for (size_t d = axes.size(); d-- > 0; cell /= axes[d].count) {
    box.offsets[d] = axes[d].offset + (cell % axes[d].count * axes[d].size);
  }
  return box;
}

int64_t Grid::cell_owner(int64_t cell) const {
  int64_t result = owner;
  for (size_t d = axes.size(); d-- > 0; cell /= axes[d].count) {
    result += cell % axes[d].count * axes[d].step;
  }
  return result;
}

std::optional<int64_t> Grid::find_cell(const Box& box) const {
  if (box.sizes.size() != axes.size()) return std::nullopt;
  int64_t cell = 0;
  for (size_t d = 0; d < axes.size(); ++d) {
    const Axis& axis = axes[d];
    const int64_t distance = box.offsets[d] - axis.offset;
    if (box.sizes[d] != axis.size || distance < 0 || distance % axis.size != 0 ||
        distance / axis.size >= axis.count) {
      return std::nullopt;
    }
    cell = (cell * axis.count) + (distance / axis.size);
  }
  return cell;
}

void Grid::for_each_cell(const Box& box, const std::function<void(int64_t, int64_t)>& visit) const {
  visit_cells(*this, box, 0, 0, owner, visit);
}

std::strong_ordering compare_cells(const Grid& a, const Grid& b) {
  return std::lexicographical_compare_three_way(
      a.axes.begin(), a.axes.end(), b.axes.begin(), b.axes.end(), [](const Axis& x, const Axis& y) {
        return std::tie(x.offset, x.size, x.count) <=> std::tie(y.offset, y.size, y.count);
      });
}

void coalesce(std::vector<Grid>& grids) {
  if (grids.size() < 2) return;
  // Copies come last: joining a replica that is still incomplete would stop it from growing.
  const size_t dimensions = grids.front().axes.size();
  for (size_t d = dimensions; d-- > 0 && grids.size() > 1;) coalesce_along(grids, d);
  if (grids.size() > 1) coalesce_along(grids, dimensions);
}

}  // namespace shardkit::layout
