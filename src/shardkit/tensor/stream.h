#pragma once

#include <c10/core/Device.h>

#include <functional>

namespace shardkit::tensor {

/// Returns a function that blocks its thread until the device has done what its current stream has
/// been given so far. It may be called on any thread. The CPU has always done it.
std::function<void()> mark_stream(c10::Device device);

}  // namespace shardkit::tensor
