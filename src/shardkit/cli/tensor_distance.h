#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "shardkit/store/source.h"

namespace shardkit::cli {

struct Distance {
  /// The largest absolute difference. Two NaNs are equal; a NaN is infinitely far from a number.
  double largest = 0;
  int64_t elements = 0;  ///< How many differ.
};

/// Compares tensors of two sources, a slab at a time.
class TensorComparer {
 public:
  /// `progress` is told each number of the first tensor's bytes that has been compared.
  TensorComparer(store::Source& first, store::Source& second, std::function<void(int64_t)> progress)
      : first_(first), second_(second), progress_(std::move(progress)) {}

  /// The tensors must have the same shape and the same `format::numbers_per_element`.
  Distance measure(size_t in_first, size_t in_second);

 private:
  store::Source& first_;
  store::Source& second_;
  std::function<void(int64_t)> progress_;
  std::vector<std::byte> first_slab_;
  std::vector<std::byte> second_slab_;
};

}  // namespace shardkit::cli
