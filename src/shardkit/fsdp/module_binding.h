#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>

#include "shardkit/comm/custom.h"

namespace shardkit::fsdp {

/// Which form of their parameters a unit's modules have.
enum class View : uint8_t {
  kSharded,
  /// Unsharded as attributes (`linear.weight`), and sharded in listings (`parameters()`).
  kUnshardedAttributes,
  kUnsharded,
};

/// One unit's view of its Python or LibTorch modules. It numbers the parameters, and each has three
/// tensors:
///
///  - the *sharded* parameter, which the user and the optimizer hold: a DTensor in Python;
///  - its *local* shard, this rank's part as a plain tensor: in C++ the same tensor;
///  - the *unsharded* parameter, which modules compute with. It has memory only while gathered.
///
/// It holds no module, and may be called on any thread.
class ModuleBinding {
 public:
  virtual ~ModuleBinding() = default;

  // These two take no lock. The user may swap or replace the tensor, so do not keep the result.
  [[nodiscard]] virtual const at::Tensor& sharded(size_t param) const = 0;
  [[nodiscard]] virtual const at::Tensor& local(size_t param) const { return sharded(param); }

  /// Swaps all the parameters in their modules.
  virtual void show(View view) = 0;
  /// Runs a loop over the parameters. Python takes the GIL once for all of it.
  virtual void batched(c10::function_ref<void()> work) const { work(); }

  /// A tensor with the parameter's full shape and its strides.
  [[nodiscard]] virtual at::Tensor pattern(size_t param) const = 0;
  /// Returns the unsharded parameter, as an autograd leaf over the storage of `blank`.
  virtual at::Tensor make_unsharded(size_t param, const at::Tensor& blank) = 0;
  /// For a sharded parameter with other memory: a conversion by swapping tensors loses its hooks.
  virtual void restore_hooks(size_t /*param*/) {}

  /// The plain tensor inside a DTensor, or the tensor itself.
  [[nodiscard]] virtual at::Tensor local_of(const at::Tensor& tensor) const { return tensor; }
  /// The unsharded parameter's gradient as a plain tensor.
  [[nodiscard]] virtual at::Tensor plain_gradient(size_t /*param*/, at::Tensor gradient) const {
    return gradient;
  }

  // These two are called only within `batched`.

  /// Makes a gradient for the sharded parameter. If it is to be `reused`, the binding keeps it.
  virtual at::Tensor wrap_gradient(size_t /*param*/, const at::Tensor& local, bool /*reused*/) {
    return local;
  }
  /// The local tensor of the gradient that was kept, if nobody else can reach that any more.
  /// `wrap_gradient` then gives the same gradient again.
  [[nodiscard]] virtual at::Tensor spare_gradient(size_t /*param*/) const { return {}; }

  // The program's own collectives for the unit, if it has given any. All ranks have the same.

  [[nodiscard]] virtual comm::AllGatherRows custom_all_gather() const { return {}; }
  [[nodiscard]] virtual comm::ReduceRows custom_reduce() const { return {}; }

  // For GroupOptions::subclasses.

  /// Its `take` fills the unsharded parameters, and returns nothing.
  virtual std::unique_ptr<comm::Gather> start_gathering_subclasses() { return nullptr; }
  virtual void free_subclasses() {}

  /// Whether optimizers announce their steps. If not, an incomplete gradient throws when it is
  /// read.
  [[nodiscard]] virtual bool announces_steps() const = 0;
};

}  // namespace shardkit::fsdp
