#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>

namespace shardkit::tensor {

/// Keeps freed host buffers for reuse. A step asks for the same sizes every time, and malloc would
/// return large ones to the kernel and fault them in again. Devices have caching allocators of
/// their own, which are used as they are. Thread-safe; buffers may outlive the pool.
class Pool {
 public:
  Pool();

  at::DataPtr allocate(size_t bytes, at::Device device);
  at::Tensor empty(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);

 private:
  struct Shelves;
  struct Loan;

  std::shared_ptr<Shelves> shelves_;
};

/// Whether an allocation threw this, on any device.
bool is_out_of_memory(const std::exception& error);

/// The memory at `offset` bytes into a tensor's storage, which it keeps alive.
at::DataPtr part_of(const at::Tensor& tensor, int64_t offset);

}  // namespace shardkit::tensor
