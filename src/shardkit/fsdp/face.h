#pragma once

#include <ATen/core/Tensor.h>

namespace shardkit::fsdp {

/// How one parameter appears in a front's modules. The kinds of tensor:
///
///  - the *leaf* is what the user and the optimizer hold: a DTensor in Python, the shard in C++;
///  - the *shard* is this rank's part, as a plain tensor;
///  - the *whole* is what modules compute with. It has memory only while it is gathered.
///
/// A face holds its modules weakly. It may be called on any thread.
class Face {
 public:
  virtual ~Face() = default;

  /// Notices a leaf that the user has replaced in a module. No forward or backward is running.
  virtual void refresh() = 0;
  [[nodiscard]] virtual at::Tensor leaf() const = 0;
  /// The plain tensor inside the leaf, or inside its gradient.
  [[nodiscard]] virtual at::Tensor local_of(const at::Tensor& tensor) const = 0;
  /// The reverse, for a gradient.
  [[nodiscard]] virtual at::Tensor like_leaf(const at::Tensor& local) const = 0;

  /// Returns the whole, as an autograd leaf over the storage of `blank`.
  virtual at::Tensor make_whole(const at::Tensor& blank) = 0;
  /// The whole's gradient as a plain tensor.
  [[nodiscard]] virtual at::Tensor plain_gradient(const at::Tensor& gradient) const = 0;

  /// Puts the whole in the modules, or the leaf.
  virtual void show(bool whole) = 0;
};

}  // namespace shardkit::fsdp
