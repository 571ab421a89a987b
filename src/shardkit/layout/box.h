#pragma once

#include <cstdint>
#include <vector>

namespace shardkit::layout {

using Shape = std::vector<int64_t>;

/// A rectangular part of a tensor, in elements. A scalar's box has no dimensions and one element.
struct Box {
  Shape offsets;
  Shape sizes;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

  [[nodiscard]] int64_t numel() const;
  [[nodiscard]] bool empty() const;

  bool operator==(const Box&) const = default;
};

}  // namespace shardkit::layout
