// Runs the CPU's kernels for the checking device, and counts them as CUDA would launch them.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include <algorithm>
#include <regex>

#include "costs.h"
#include "device.h"

namespace checking {
namespace {

const c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);
const c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone();
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, device_allocator(), kDeviceKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

void fit_storage(const at::Tensor& tensor) {
  const size_t bytes = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.element_size(), tensor.storage_offset());
  if (bytes <= tensor.storage().nbytes()) return;
  at::detail::getPrivateUse1Hooks().resizePrivateUse1Bytes(tensor.storage(), bytes);
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  fit_storage(self);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the operator's signature.
}

/// A copy to or from the host moves plain bytes, so anything else takes a kernel too.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  const auto locked = lock();
  const StreamId stream = current_stream();
  const auto bytes = static_cast<int64_t>(to.nbytes());
  const double in_memory = cost::kByteOfMemory * static_cast<double>(bytes + from.nbytes());
  const bool within = is_on_device(from) && is_on_device(to);
  if (within || from.dtype() != to.dtype() || !from.is_contiguous() || !to.is_contiguous()) {
    const Launch kernel = launch(stream, "copy_", bytes, cost::kLaunch + in_memory);
    if (within) {
      access(to, Access::kWrite, kernel).copy_(access(from, Access::kRead, kernel));
      return to;
    }
  }
  const at::Tensor& host = is_on_device(to) ? from : to;
  const Launch copy =
      launch(stream, is_on_device(to) ? "upload" : "download", bytes,
             cost::kLaunch + cost::kByteToHost * static_cast<double>(host.nbytes()));
  const bool later = non_blocking && is_pinned(host.storage().data());
  if (is_on_device(to)) {
    access(to, Access::kWrite, copy).copy_(later ? upload_later(from, copy) : from);
  } else if (later) {
    download_later(to, access(from, Access::kRead, copy), copy);
  } else {
    to.copy_(access(from, Access::kRead, copy));
  }
  if (!non_blocking || (!later && !is_on_device(to))) host_waits(now(stream));
  return to;
}

void record_tensor(at::Tensor& self, c10::Stream stream) {
  record_stream(self.storage().data_ptr(), stream.id());
}

/// `parameter.data = ...` may move a tensor between the CPU and CUDA.
bool can_stand_for(const at::Tensor& a, const at::Tensor& b) {
  return a.layout() == b.layout() && !a.is_meta() && !b.is_meta();
}

/// Replaces each tensor in an argument or a result.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) {
    if (list.get(i).isTensor()) list.set(i, change(list.get(i).toTensor()));
  }
  return list;
}

bool writes(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// One call of an operator on the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        name_(op.schema().name().substr(std::string_view("aten::").size())),
        stack_(stack),
        arguments_(torch::jit::pop(stack, op.schema().arguments().size())) {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const Access kind = writes(op.schema().arguments()[i]) ? Access::kWrite : Access::kRead;
      map_tensors(arguments_[i], [&](const at::Tensor& tensor) {
        if (tensor.defined()) tensors_.push_back({tensor, kind, i});
        return tensor;
      });
    }
  }

  void run() {
    if (name_ == "_foreach_copy_" && !is_one_launch()) return copy_one_by_one();
    const auto locked = lock();
    check_devices();
    const Launch kernel = count();
    size_t next = 0;
    for (const c10::IValue& argument : arguments_) {
      const auto on_host = [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        Operand& operand = tensors_[next++];
        return operand.host = is_on_device(tensor) ? access(tensor, operand.kind, kernel) : tensor;
      };
      stack_.push_back(argument.isDevice() ? at::Device(at::kCPU) : map_tensors(argument, on_host));
    }
    op_.redispatchBoxed(kCpuKeys, &stack_);
    return_to_device(kernel);
    const bool tells_host = op_.hasTag(at::Tag::data_dependent_output) ||
                            (op_.hasTag(at::Tag::dynamic_output_shape) && name_ != "index");
    if (tells_host) host_waits(now(kernel.stream));
  }

 private:
  struct Operand {
    at::Tensor tensor;
    Access kind;
    size_t argument;
    at::Tensor host;
  };

  void check_devices() const {
    for (const Operand& operand : tensors_) {
      TORCH_CHECK(is_on_device(operand.tensor) || operand.tensor.dim() == 0 ||
                      op_.schema().arguments()[operand.argument].name() == "indices",
                  "Expected all tensors to be on the same device, but ", name_, " found one on ",
                  operand.tensor.device());
    }
  }

  /// CUDA's kernels for lists take only some, and otherwise go through them one by one.
  [[nodiscard]] bool is_one_launch() const {
    const bool foreach = name_.starts_with("_foreach_");
    if (!foreach && name_ != "_chunk_cat" && name_ != "split_with_sizes_copy") return true;
    std::map<size_t, at::ScalarType> dtypes;
    return std::ranges::all_of(tensors_, [&](const Operand& operand) {
      const at::Tensor& tensor = operand.tensor;
      if (!arguments_[operand.argument].isTensorList() && tensor.dim() == 0) return true;
      const bool converts = name_ == "_foreach_copy_" || name_ == "_chunk_cat";
      const auto dtype =
          dtypes.emplace(converts ? operand.argument : 0, tensor.scalar_type()).first;
      return is_on_device(tensor) && dtype->second == tensor.scalar_type() &&
             (foreach ? tensor.is_non_overlapping_and_dense() : tensor.is_contiguous());
    });
  }

  void copy_one_by_one() const {
    const size_t count = tensors_.size() / 2;
    for (size_t i = 0; i < count; ++i) {
      tensors_[i].tensor.copy_(tensors_[count + i].tensor, arguments_.at(2).toBool());
    }
  }

  [[nodiscard]] Launch count() const {
    int64_t written = 0;
    double seconds = cost::kLaunch;
    for (const Operand& operand : tensors_) {
      const auto bytes = static_cast<int64_t>(operand.tensor.nbytes());
      written += operand.kind == Access::kWrite ? bytes : 0;
      seconds += cost::kByteOfMemory * static_cast<double>(bytes);
    }
    if (name_ == "mm" || name_ == "bmm" || name_ == "addmm") {
      const size_t first = name_ == "addmm" ? 1 : 0;
      seconds += cost::kMultiplyAdd * static_cast<double>(tensors_[first].tensor.numel() *
                                                          tensors_[first + 1].tensor.size(-1));
    }
    const auto in_first = std::ranges::count(tensors_, 0, &Operand::argument);
    const int64_t launches =
        is_one_launch() ? 1 : std::max(in_first, std::ssize(tensors_) - in_first);
    for (int64_t i = 1; i < launches; ++i) launch(current_stream(), name_, 0, cost::kLaunch);
    return launch(current_stream(), name_, written, seconds);
  }

  void return_to_device(const Launch& kernel) {
    // An empty `out` has been given a size.
    for (const auto& [tensor, kind, argument, host] : tensors_) {
      if (kind == Access::kRead || !is_on_device(tensor) || tensor.sizes() == host.sizes())
        continue;
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
      fit_storage(tensor);
      access(tensor, Access::kWrite, kernel).copy_(host);
    }
    const auto on_device = [&](const at::Tensor& host) {
      if (!host.defined()) return host;
      for (const Operand& operand : tensors_) {
        if (operand.kind == Access::kWrite && operand.host.is_same(host)) return operand.tensor;
      }
      const at::Tensor dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
      at::Tensor result =
          empty_strided(dense.sizes(), dense.strides(), host.scalar_type(), {}, {}, {});
      access(result, Access::kWrite, kernel).copy_(dense);
      return result;
    };
    for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); ++i) {
      stack_[i] = map_tensors(stack_[i], on_device);
    }
  }

  const c10::OperatorHandle& op_;
  std::string name_;
  torch::jit::Stack& stack_;
  std::vector<c10::IValue> arguments_;
  std::vector<Operand> tensors_;
};

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Call(op, *stack).run();
}

/// The CPU's kernels for views never look at the memory.
void run_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kCpuKeys, stack);
}

}  // namespace

void register_operators() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, 0);
  library->impl("empty.memory_format", empty);
  library->impl("empty_strided", empty_strided);
  library->impl("resize_", resize);
  library->impl("_copy_from", copy_from);
  library->impl("_has_compatible_shallow_copy_type", can_stand_for);
  library->impl("record_stream", record_tensor);

  // These have composite kernels, which would win here and launch many. CUDA has its own.
  const std::regex fused(
      "aten::(_foreach_.*|_chunk_cat|split_with_sizes_copy|convolution(_backward)?)");
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") ||
        op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) ||
        !(op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
          std::regex_match(name.name, fused))) {
      continue;
    }
    const std::vector<c10::Argument>& results = op->schema().returns();
    const bool view = name.name == "aten::set_" || name.name == "aten::is_set_to" ||
                      (!results.empty() && results[0].alias_info() && !writes(results[0]));
    library->impl(c10::toString(name).c_str(),
                  view ? torch::CppFunction::makeFromBoxedFunction<&run_view>()
                       : torch::CppFunction::makeFromBoxedFunction<&run_kernel>());
  }
}

}  // namespace checking
