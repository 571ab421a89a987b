#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

namespace shardkit::checkpoint {

/// Host memory for many buffers, which is kept and used again.
///
/// It is several blocks, each a power of two in size, since torch rounds pinned memory up to one:
/// a single block for 17 GiB would pin 32.
class Arena {
 public:
  struct Place {
    at::Tensor block;  ///< Bytes.
    int64_t offset = 0;
  };

  /// A place for each size. Those of the last call are given up.
  std::vector<Place> reserve(std::span<const int64_t> sizes, bool pinned);

 private:
  /// As many as fit, from the first on.
  std::vector<Place> place(std::span<const int64_t> sizes, bool may_grow);

  std::vector<at::Tensor> blocks_;
  bool pinned_ = false;
};

}  // namespace shardkit::checkpoint
