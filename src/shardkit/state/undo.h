#pragma once

// What makes a load or a setter all or nothing, though the user's code may refuse it half-way.

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "shardkit/layout/box.h"

namespace shardkit::state {

using Change = std::function<void()>;
using Changes = std::vector<Change>;

/// The other ranks may wait for this one in a later change, so all run before a failure is thrown.
void apply_all(const Changes& changes);

/// If `apply` throws, `undo` runs first, if there is one. It may communicate, so not on a
/// PeerError.
void apply_or_undo(const Change& apply, const Change& undo);

/// What some tensors held, in host memory.
class Backup {
 public:
  /// A tensor with no memory is passed over, and one that is added twice is copied once.
  void add(const at::Tensor& tensor);
  void put_back() const;

 private:
  struct Copy {
    at::Tensor original;
    std::vector<int64_t> sizes;
    // NOLINTNEXTLINE(*-avoid-c-arrays): a vector would clear them first
    std::unique_ptr<std::byte[]> bytes;

    [[nodiscard]] at::Tensor as_tensor() const;
  };

  /// By address, sizes and strides.
  std::map<std::tuple<const void*, layout::Shape, layout::Shape>, Copy> copies_;
};

}  // namespace shardkit::state
