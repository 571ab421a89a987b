#include "shardkit/layout/geometry.h"

#include <algorithm>

#include "shardkit/base/checked.h"

namespace shardkit::layout {
namespace {

/// Steps `index` through the first `index.size()` of `sizes`; false once it has wrapped around.
bool advance_index(Shape& index, const Shape& sizes) {
  for (size_t d = index.size(); d-- > 0;) {
    if (++index[d] < sizes[d]) return true;
    index[d] = 0;
  }
  return false;
}

/// The dimension in which the boxes start at the most places; a sweep along it compares the fewest.
size_t most_divided_dimension(const std::vector<const Box*>& boxes) {
  size_t best = 0;
  ptrdiff_t most = 0;
  for (size_t d = 0; d < boxes.front()->offsets.size(); ++d) {
    Shape starts;
    for (const Box* box : boxes) starts.push_back(box->offsets[d]);
    std::ranges::sort(starts);
    const ptrdiff_t count = std::unique(starts.begin(), starts.end()) - starts.begin();
    if (count > most) {
      most = count;
      best = d;
    }
  }
  return best;
}

bool boxes_overlap(const Box& a, const Box& b) {
  for (size_t d = 0; d < a.sizes.size(); ++d) {
    if (std::max(a.offsets[d], b.offsets[d]) >=
        std::min(a.offsets[d] + a.sizes[d], b.offsets[d] + b.sizes[d])) {
      return false;
    }
  }
  return true;
}

void check_disjoint(std::vector<const Box*> boxes) {
  if (boxes.size() < 2) return;
  if (boxes.front()->sizes.empty()) fail("a scalar has ", boxes.size(), " boxes");
  const size_t d = most_divided_dimension(boxes);
  std::ranges::sort(boxes, {}, [d](const Box* box) { return box->offsets[d]; });
  for (size_t i = 0; i < boxes.size(); ++i) {
    const int64_t end = boxes[i]->offsets[d] + boxes[i]->sizes[d];
    for (size_t j = i + 1; j < boxes.size() && boxes[j]->offsets[d] < end; ++j) {
      if (boxes_overlap(*boxes[i], *boxes[j])) {
        fail("the boxes ", to_string(*boxes[i]), " and ", to_string(*boxes[j]), " overlap");
      }
    }
  }
}

}  // namespace

int64_t Box::numel() const {
  return layout::numel(sizes);
}

bool Box::empty() const {
  return std::ranges::find(sizes, 0) != sizes.end();
}

void check_dimensions(size_t count) {
  if (count > kMaxDimensions) {
    fail_inconclusive("a shape has ", count, " dimensions; the limit is ", kMaxDimensions);
  }
}

int64_t numel(const Shape& shape) {
  // Zeros are left out of the product so that the strides of an empty tensor cannot overflow.
  int64_t product = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) fail("the shape ", to_string(shape), " has a negative size");
    empty = empty || size == 0;
    product = checked_mul(product, std::max<int64_t>(size, 1));
  }
  return empty ? 0 : product;
}

Shape row_major_strides(const Shape& sizes) {
  Shape strides(sizes.size(), 1);
  for (size_t d = sizes.size(); d-- > 1;) strides[d - 1] = strides[d] * sizes[d];
  return strides;
}

std::string to_string(const Shape& shape) {
  std::string out = "[";
  for (size_t d = 0; d < shape.size(); ++d) {
    out.append(d == 0 ? "" : ", ").append(std::to_string(shape[d]));
  }
  return out + "]";
}

std::string to_string(const Box& box) {
  std::string out = "[";
  for (size_t d = 0; d < std::min(box.offsets.size(), box.sizes.size()); ++d) {
    // Unsigned, since a box that is being refused may hold anything.
    const uint64_t end = static_cast<uint64_t>(box.offsets[d]) + box.sizes[d];
    out += concat(d == 0 ? "" : ", ", box.offsets[d], ":", static_cast<int64_t>(end));
  }
  return out + "]";
}

bool fits(const Box& box, const Shape& shape) {
  if (box.offsets.size() != shape.size() || box.sizes.size() != shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (box.offsets[d] < 0 || box.sizes[d] < 0 || box.offsets[d] > shape[d] ||
        box.sizes[d] > shape[d] - box.offsets[d]) {
      return false;
    }
  }
  return true;
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  if (!boxes_overlap(a, b)) return std::nullopt;
  Box shared = a;
  for (size_t d = 0; d < a.sizes.size(); ++d) {
    shared.offsets[d] = std::max(a.offsets[d], b.offsets[d]);
    shared.sizes[d] =
        std::min(a.offsets[d] + a.sizes[d], b.offsets[d] + b.sizes[d]) - shared.offsets[d];
  }
  return shared;
}

Range chunk(int64_t length, int64_t parts, int64_t index) {
  const int64_t size = ceil_div(length, parts);
  const int64_t offset = std::min(length, size * index);
  return {offset, std::min(size, length - offset)};
}

Box chunk(Box box, size_t dim, int64_t parts, int64_t index) {
  const Range range = chunk(box.sizes.at(dim), parts, index);
  box.offsets[dim] += range.offset;
  box.sizes[dim] = range.size;
  return box;
}

void check_cover(const Shape& shape, std::span<const Box> boxes) {
  const int64_t wanted = numel(shape);
  std::vector<const Box*> filled;
  for (const Box& box : boxes) {
    if (box.empty()) continue;
    if (!fits(box, shape)) {
      fail("the box ", to_string(box), " lies outside the shape ", to_string(shape));
    }
    filled.push_back(&box);
  }
  check_disjoint(filled);
  int64_t covered = 0;
  for (const Box* box : filled) covered += box->numel();
  if (covered != wanted) {
    fail("the boxes cover ", covered, " of the ", wanted, " elements of ", to_string(shape));
  }
}

void for_each_run(const Box& region, const Box& from, const Box& to,
                  const std::function<void(int64_t, int64_t, int64_t)>& visit) {
  if (region.empty()) return;
  size_t outer = region.sizes.size();
  int64_t length = 1;
  while (outer > 0) {
    const int64_t size = region.sizes[--outer];
    length *= size;
    if (size != from.sizes[outer] || size != to.sizes[outer]) break;
  }
  const Shape from_strides = row_major_strides(from.sizes);
  const Shape to_strides = row_major_strides(to.sizes);
  Shape index(outer, 0);
  for (bool more = true; more; more = advance_index(index, region.sizes)) {
    int64_t from_at = 0;
    int64_t to_at = 0;
    for (size_t d = 0; d < region.sizes.size(); ++d) {
      const int64_t at = region.offsets[d] + (d < outer ? index[d] : 0);
      from_at += (at - from.offsets[d]) * from_strides[d];
      to_at += (at - to.offsets[d]) * to_strides[d];
    }
    visit(from_at, to_at, length);
  }
}

std::vector<Box> split_into_slabs(const Box& box, int64_t max_elements) {
  if (box.empty()) return {};
  if (box.numel() <= max_elements) return {box};
  if (max_elements < 1) fail("a slab must have room for one element");
  const Shape strides = row_major_strides(box.sizes);
  size_t cut = 0;
  while (strides[cut] > max_elements) ++cut;
  const int64_t step = max_elements / strides[cut];

  std::vector<Box> slabs;
  Shape index(cut, 0);
  for (bool more = true; more; more = advance_index(index, box.sizes)) {
    Box slab = box;
    for (size_t d = 0; d < cut; ++d) {
      slab.offsets[d] += index[d];
      slab.sizes[d] = 1;
    }
    for (int64_t at = 0; at < box.sizes[cut]; at += step) {
      slab.offsets[cut] = box.offsets[cut] + at;
      slab.sizes[cut] = std::min(step, box.sizes[cut] - at);
      slabs.push_back(slab);
    }
  }
  return slabs;
}

}  // namespace shardkit::layout
