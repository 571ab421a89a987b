#pragma once

// For the rare tensor that ranks need in full outside its unit's gathers. It travels over
// the channel. Every rank must make these calls.

#include <ATen/core/Tensor.h>

#include "shardkit/base/channel.h"
#include "shardkit/comm/mesh.h"
#include "shardkit/tensor/split.h"

namespace shardkit::fsdp {

void copy_from_first_rank(Channel& channel, const at::Tensor& tensor);

/// Has the gradient hooks of a parameter that is being sharded see what they would in one process:
/// the full gradient, averaged over the ranks.
void move_gradient_hooks(const at::Tensor& original, const at::Tensor& shard,
                         const tensor::Split& split, const Mesh& mesh);

}  // namespace shardkit::fsdp
