#pragma once

// Whole tensors from shards and back, over a channel. They pass in slabs of a few MiB, so a rank
// that keeps nothing needs next to no memory. Every rank must make these calls.

#include "shardkit/base/channel.h"
#include "shardkit/state/parts.h"

namespace shardkit::state {

/// The whole tensor on `device`, or an undefined one if `keep` is false.
at::Tensor gather_whole(const Leaf& leaf, Channel& channel, bool keep, at::Device device);

/// Fills each rank's `target` from rank 0's `whole`, which the others need not have.
void scatter_whole(const at::Tensor& whole, const Leaf& target, Channel& channel);

/// Rank 0's tree. On other ranks its tensors are on the meta device: they have shapes and dtypes.
StateDict broadcast_outline(const StateDict& dict, Channel& channel);

}  // namespace shardkit::state
