#pragma once

// Full tensors from shards and back. They pass in slabs of a few MiB, so a rank that keeps nothing
// needs next to no memory. Every rank must make these calls.

#include <functional>
#include <span>

#include "shardkit/base/channel.h"
#include "shardkit/state/state_dict.h"

namespace shardkit::state {

/// The full tensor on `device`, or an undefined one if `keep` is false.
at::Tensor gather_full(const LocalTensor& tensor, Channel& channel, bool keep, at::Device device);

/// Overwrites each rank's bytes with rank 0's.
using SendBytes = std::function<void(const at::Tensor& bytes)>;

/// Sends bytes that are on the CPU.
SendBytes send_over(Channel& channel);

/// Fills this rank's `targets`, which may be none, from rank 0's `full`. On other ranks, that is on
/// the meta device. Each slab passes through `buffer`, a tensor of bytes that grows as needed.
void broadcast_full(const at::Tensor& full, std::span<const LocalTensor> targets,
                    const SendBytes& send, const at::Tensor& buffer);

/// Rank 0's tree. On other ranks its tensors are on the meta device: they have shapes and dtypes.
StateDict broadcast_outline(const StateDict& dict, Channel& channel);

}  // namespace shardkit::state
