#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace shardkit::checkpoint {

/// What some tensors held, in host memory, so that a load can be undone when a setter refuses it.
class Backup {
 public:
  /// Tensors with no memory are passed over, and a tensor that is given twice is copied once.
  explicit Backup(std::span<const at::Tensor> tensors);

  void put_back() const;

 private:
  struct Copy {
    at::Tensor original;
    std::vector<int64_t> sizes;
    std::unique_ptr<std::byte[]>
        bytes;  // NOLINT(*-avoid-c-arrays): a vector would clear them first

    [[nodiscard]] at::Tensor as_tensor() const;
  };

  std::vector<Copy> copies_;
};

}  // namespace shardkit::checkpoint
