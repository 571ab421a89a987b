#pragma once

#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/optim/clip.h"

namespace shardkit::optim {

/// A gradient as a plain tensor, and whether this rank is the one to count these elements.
struct LocalGradient {
  at::Tensor values;
  bool counted = true;
};

/// `clip_grad_norm_` for a front that knows how its gradients lie.
at::Tensor clip_local_gradients(const std::vector<LocalGradient>& gradients, double max_norm,
                                const ClipOptions& options, Channel& channel);

}  // namespace shardkit::optim
