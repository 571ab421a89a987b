#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace shardkit::tensor {

/// Buffers start on a cache line, which also suits every dtype.
constexpr int64_t align(int64_t bytes) {
  return (bytes + 63) / 64 * 64;
}

/// Up to this size memcpy beats ATen's copy, which takes longer to start but uses all threads.
constexpr size_t kLargestPlainCopy = size_t{1} << 20;

/// A contiguous tensor with a storage object of its own. `memory` may be null, to be filled later.
at::Tensor over(at::DataPtr memory, at::IntArrayRef shape, at::ScalarType dtype);

/// The reverse of `over`. The tensor must not be used again.
at::DataPtr take_memory(const at::Tensor& tensor);

/// A view of `tensor`'s memory, with `offset` in the new elements from its beginning. It does not
/// pass the dispatcher, which costs more than copying a small parameter.
at::Tensor reinterpret(const at::Tensor& tensor, at::ScalarType dtype, at::IntArrayRef sizes,
                       at::IntArrayRef strides, int64_t offset);

/// Makes `tensor` a view of `other`, which has its shape, strides and dtype.
void share_memory_of(const at::Tensor& tensor, const at::Tensor& other);

/// Whether the tensor's bytes are its elements, row-major, in host memory.
bool is_plain_memory(const at::Tensor& tensor);

/// Copies pairwise, and converts dtypes. An accelerator gets one kernel for a list of one dtype,
/// and the host does not wait for it.
void copy_each(at::TensorList targets, at::TensorList sources);

/// Frees a tensor's memory but keeps its shape, so that views and autograd's saved references to
/// it stay valid. Until `refill`, a touch of its data throws `message`.
void release(const at::Tensor& tensor, const std::string& message);
/// With the message of an earlier `release`, which the storage has kept.
void release_again(const at::Tensor& tensor);
void refill(const at::Tensor& tensor, at::DataPtr memory);

/// `refill` with memory that stays the caller's, and stays as it is: an operator that asks for a
/// writable pointer, through any alias, first gives the tensor a private copy. The caller keeps the
/// memory until the next `release` or `refill`.
void lend(const at::Tensor& tensor, const at::DataPtr& memory);
/// Whether the tensor is still over the memory that it was lent.
bool is_over(const at::Tensor& tensor, const at::DataPtr& memory);

/// For a tensor that was lent memory: whether an array, such as NumPy's, points into its own copy.
bool is_exported(const at::Tensor& tensor);

/// Has operators that read the tensor throw `message`. It can still be overwritten.
void forbid_reading(const at::Tensor& tensor, const std::string& message);
void allow_reading(const at::Tensor& tensor);

/// Whether two tensors of one shape and dtype hold the same bits. The host waits for a device.
bool same_bits(const at::Tensor& a, const at::Tensor& b);
/// A tensor's bytes, with a row for each element. It is a copy unless the tensor is contiguous.
at::Tensor element_bytes(const at::Tensor& tensor);

/// A tensor's elements as a message for another rank, and back, as a flat tensor on the CPU.
std::string to_bytes(const at::Tensor& tensor);
at::Tensor from_bytes(std::string_view bytes, at::ScalarType dtype);

/// The count of in-place edits. An inference tensor has none.
int64_t version_of(const at::Tensor& tensor);

}  // namespace shardkit::tensor
