#include "shardkit/tensor/memory.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

namespace shardkit::tensor {
namespace {

// A storage can be closed to all access, but torch has no call that opens it again, or that closes
// it to readers alone. An explicit instantiation may name a private member, which gives us the
// flags.
using StorageFlag = bool c10::StorageImpl::*;
StorageFlag access_forbidden_flag();
StorageFlag writers_check_flag();

template <StorageFlag Forbidden, StorageFlag WritersCheck>
struct ExposeFlags {
  friend StorageFlag access_forbidden_flag() { return Forbidden; }
  friend StorageFlag writers_check_flag() { return WritersCheck; }
};
template struct ExposeFlags<&c10::StorageImpl::throw_on_immutable_data_ptr_,
                            &c10::StorageImpl::has_mutable_data_ptr_check_>;

void own_nothing(void* /*context*/) {}

[[maybe_unused]] void make_private(c10::StorageImpl* storage) {
  // The threads of one kernel may all ask for the pointer.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (storage->data_ptr().get_deleter() != own_nothing) return;
  storage->set_data_ptr_noswap(storage->allocator()->clone(storage->data(), storage->nbytes()));
}

template <typename Storage>
void copy_on_write(Storage* storage, void* data, at::Device device) {
  if constexpr (requires { storage->clear_materializer(); }) {
    storage->set_data_ptr_noswap({data, nullptr, own_nothing, device});
    storage->set_materializer(make_private);
  } else {
    // torch 2.11 copies a storage whose context has another reference. This one always has.
    static auto* const context = new c10::impl::cow::COWDeleterContext({nullptr, own_nothing});
    context->increment_refcount();
    storage->set_data_ptr_noswap({data, context, c10::impl::cow::cow_deleter, device});
  }
}

template <typename Storage>
void stop_copying_on_write(Storage* storage) {
  if constexpr (requires { storage->clear_materializer(); }) storage->clear_materializer();
}

}  // namespace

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

void share_memory_of(const at::Tensor& tensor, const at::Tensor& other) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(other.storage());
  tensor.unsafeGetTensorImpl()->set_storage_offset(other.storage_offset());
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
    if (targets[i].numel() == 0) continue;  // Its pointer may be null, which memcpy forbids.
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

void release_again(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.*access_forbidden_flag() = true;
  stop_copying_on_write(&storage);
  storage.set_data_ptr_noswap(at::DataPtr(nullptr, tensor.device()));
}

void refill(const at::Tensor& tensor, at::DataPtr memory) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.*access_forbidden_flag() = false;
  stop_copying_on_write(&storage);
  storage.set_data_ptr_noswap(std::move(memory));
}

void lend(const at::Tensor& tensor, const at::DataPtr& memory) {
  refill(tensor, at::DataPtr(memory.get(), tensor.device()));
  if (tensor.numel() == 0) return;
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (!tensor.is_cpu()) storage->set_allocator(c10::GetAllocator(tensor.device().type()));
  storage->set_resizable(true);  // `numpy()` turns it off.
  copy_on_write(storage, memory.get(), tensor.device());
}

bool is_exported(const at::Tensor& tensor) {
  return tensor.numel() > 0 && !tensor.storage().resizable();
}

bool is_over(const at::Tensor& tensor, const at::DataPtr& memory) {
  return tensor.storage().data() == memory.get();
}

void forbid_reading(const at::Tensor& tensor, const std::string& message) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  at::DataPtr memory = storage.set_data_ptr(at::DataPtr(nullptr, tensor.device()));
  release(tensor, message);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.*writers_check_flag() = false;
}

void allow_reading(const at::Tensor& tensor) {
  refill(tensor, take_memory(tensor));
}

at::Tensor element_bytes(const at::Tensor& tensor) {
  const int64_t width = tensor.element_size();
  return reinterpret(tensor.contiguous(), at::kByte, {tensor.numel(), width}, {width, 1}, 0);
}

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0) return true;
  if (is_plain_memory(a) && is_plain_memory(b)) {
    return std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
  }
  return element_bytes(a).equal(element_bytes(b));
}

std::string to_bytes(const at::Tensor& tensor) {
  const at::Tensor plain = tensor.detach().cpu().contiguous();
  return {static_cast<const char*>(plain.const_data_ptr()), plain.nbytes()};
}

at::Tensor from_bytes(std::string_view bytes, at::ScalarType dtype) {
  at::Tensor flat = at::empty(static_cast<int64_t>(bytes.size() / c10::elementSize(dtype)), dtype);
  bytes.copy(static_cast<char*>(flat.mutable_data_ptr()), flat.nbytes());
  return flat;
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace shardkit::tensor
