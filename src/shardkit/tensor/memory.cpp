#include "shardkit/tensor/memory.h"

#include <ATen/ops/_foreach_copy.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace shardkit::tensor {
namespace {

// torch 2.11 can forbid access to a storage but has no call that allows it again. An explicit
// instantiation may name a private member, which gives us the flag.
bool c10::StorageImpl::* access_forbidden_flag();

template <bool c10::StorageImpl::* Flag>
struct ExposeFlag {
  friend bool c10::StorageImpl::* access_forbidden_flag() { return Flag; }
};
template struct ExposeFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

at::DataPtr borrow(void* data, std::shared_ptr<void> owner) {
  return {data, new std::shared_ptr<void>(std::move(owner)),
          [](void* context) { delete static_cast<std::shared_ptr<void>*>(context); }, at::kCPU};
}

at::Tensor over(at::DataPtr memory, at::IntArrayRef shape, at::ScalarType dtype) {
  // The engine's tensors outlive the call that makes them, which may run in inference mode.
  const c10::InferenceMode ordinary(false);
  const at::Device device = memory.device();
  c10::Storage storage(c10::Storage::use_byte_size_t(),
                       c10::multiply_integers(shape) * c10::elementSize(dtype), std::move(memory),
                       c10::GetAllocator(at::kCPU), /*resizable=*/false);
  if (!device.is_cpu()) storage.unsafeGetStorageImpl()->set_allocator(nullptr);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::computeDispatchKey(dtype, at::kStrided, device)),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

at::DataPtr take_memory(const at::Tensor& tensor) {
  return tensor.storage().set_data_ptr(at::DataPtr(nullptr, tensor.device()));
}

at::Tensor reinterpret(const at::Tensor& tensor, at::ScalarType dtype, at::IntArrayRef sizes,
                       at::IntArrayRef strides, int64_t offset) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(),
      c10::scalarTypeToTypeMeta(dtype));
  const int64_t start = tensor.storage_offset() * tensor.element_size() / view.element_size();
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, start + offset);
  return view;
}

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

void copy_each(at::TensorList targets, at::TensorList sources) {
  if (targets.empty()) return;
  const auto of_one_dtype = [](at::TensorList list) {
    return std::ranges::all_of(list, [&](const auto& t) { return t.dtype() == list[0].dtype(); });
  };
  if (!targets[0].is_cpu() && of_one_dtype(targets) && of_one_dtype(sources)) {
    return at::_foreach_copy_(targets, sources, /*non_blocking=*/true);
  }
  for (size_t i = 0; i < targets.size(); ++i) {
    const at::Tensor& source = sources[i];
    if (targets[i].dtype() == source.dtype() && is_plain_memory(targets[i]) &&
        is_plain_memory(source) && source.nbytes() <= kLargestPlainCopy) {
      std::memcpy(targets[i].mutable_data_ptr(), source.const_data_ptr(), source.nbytes());
    } else {
      targets[i].copy_(source, /*non_blocking=*/!targets[i].is_cpu());
    }
  }
}

void release(const at::Tensor& tensor, const std::string& message) {
  refill(tensor, at::DataPtr(nullptr, tensor.device()));
  tensor.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      message);
}

void refill(const at::Tensor& tensor, at::DataPtr memory) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.*access_forbidden_flag() = false;
  storage.set_data_ptr_noswap(std::move(memory));
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace shardkit::tensor
