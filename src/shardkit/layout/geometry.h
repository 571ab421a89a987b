#pragma once

// Arithmetic on shapes and boxes.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardkit/layout/box.h"

namespace shardkit::layout {

/// The most dimensions that a stored tensor may have.
inline constexpr size_t kMaxDimensions = 64;

/// Throws if a shape of `count` dimensions exceeds that.
void check_dimensions(size_t count);

/// The product of the sizes. Throws if one is negative or the product overflows.
int64_t numel(const Shape& shape);

/// In elements. The sizes must have passed `numel`.
Shape row_major_strides(const Shape& sizes);

/// "[512, 64]".
std::string to_string(const Shape& shape);
/// "[0:256, 0:64]".
std::string to_string(const Box& box);

/// Whether `box` has as many dimensions as `shape` and lies inside it. Any values may be passed.
bool fits(const Box& box, const Shape& shape);

/// The elements that two boxes of one tensor share, if there are any.
std::optional<Box> intersect(const Box& a, const Box& b);

struct Range {
  int64_t offset = 0;
  int64_t size = 0;

  bool operator==(const Range&) const = default;
};

/// Part `index` of `length` cut into `parts` as torch.chunk does: all parts have the rounded-up
/// size until the length runs out. An empty part has the offset `length`.
Range chunk(int64_t length, int64_t parts, int64_t index);
/// The same cut, applied to one dimension of a box.
Box chunk(Box box, size_t dim, int64_t parts, int64_t index);

/// Throws, with the reason, unless `boxes` hold every element of `shape` exactly once.
void check_cover(const Shape& shape, std::span<const Box> boxes);

/// Visits `region`, which lies inside both `from` and `to`, as the longest runs of elements that
/// are contiguous in the row-major layouts of both. Positions count elements and ascend.
void for_each_run(const Box& region, const Box& from, const Box& to,
                  const std::function<void(int64_t from_at, int64_t to_at, int64_t length)>& visit);

/// Cuts `box` into boxes of at most `max_elements` whose elements, laid end to end, are those of
/// `box` in row-major order. It lets a tensor of any size pass through a buffer of a fixed size.
std::vector<Box> split_into_slabs(const Box& box, int64_t max_elements);

}  // namespace shardkit::layout
