#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace shardkit::fsdp {

/// What a unit's modules show of a parameter.
enum class View : uint8_t {
  kLeaves,
  /// The whole as an attribute (`linear.weight`), and the leaf in listings (`parameters()`).
  kWholeAttributes,
  kWholes,
};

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

  [[nodiscard]] virtual at::Tensor leaf() const = 0;
  /// A tensor with the parameter's full shape and its strides.
  [[nodiscard]] virtual at::Tensor pattern() const = 0;
  /// The plain tensor inside the leaf, the whole or the leaf's gradient.
  [[nodiscard]] virtual at::Tensor local_of(const at::Tensor& tensor) const = 0;
  /// The reverse, for a gradient.
  [[nodiscard]] virtual at::Tensor like_leaf(const at::Tensor& local) const = 0;

  /// Returns the whole, as an autograd leaf over the storage of `blank`.
  virtual at::Tensor make_whole(const at::Tensor& blank) = 0;
  /// The whole's gradient as a plain tensor.
  [[nodiscard]] virtual at::Tensor plain_gradient(const at::Tensor& gradient) const = 0;

  virtual void show(View view) = 0;
  /// The leaf has other memory. A conversion by swapping tensors has then lost its hooks.
  virtual void restore_hooks() {}

  /// Whether the front checks each optimizer's step for gradients that must not be stepped on. If
  /// it cannot, those gradients throw when they are read.
  [[nodiscard]] virtual bool checks_steps() const = 0;
};

}  // namespace shardkit::fsdp
