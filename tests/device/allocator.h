#pragma once

#include <ATen/core/Tensor.h>

#include "order.h"

namespace checking {

constexpr at::DeviceType kDeviceType = at::kPrivateUse1;
inline at::Device the_only_device() {
  return {kDeviceType, 0};
}

/// Follows CUDA's caching allocator: a freed block may serve any later allocation on the stream
/// that allocated it, at once, unless `record_stream` has named its other users. So a new block
/// counts as written by all that its stream was given before.
///
/// Its addresses are not the host's, so host code that reads one crashes.
c10::Allocator* device_allocator();
void record_stream(const c10::DataPtr& memory, StreamId stream);
/// Has the allocation after so many more throw, once. A negative count calls that off. Returns
/// whether an earlier one was still to come.
bool fail_allocation_after(int64_t count);

c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

enum class Access : uint8_t { kRead, kWrite };

/// Reports unless the launch is ordered after the accesses that it conflicts with. Returns a CPU
/// tensor over the same memory.
at::Tensor access(const at::Tensor& tensor, Access kind, const Launch& launch);

// Copies between the device and pinned memory, which the host does not wait for.

/// `target` holds poison until the host has seen the launch finish.
void download_later(const at::Tensor& target, const at::Tensor& values, const Launch& launch);
/// Returns the values. The host must leave `source` alone until it has seen the launch finish.
at::Tensor upload_later(const at::Tensor& source, const Launch& launch);

}  // namespace checking
