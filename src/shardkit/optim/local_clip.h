#pragma once

#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/optim/clip.h"

namespace shardkit::optim {

/// A gradient as a plain tensor, and whether this rank is the one to count these elements.
struct LocalGradient {
  at::Tensor values;
  bool counted = true;
  /// Set for a parameter on a part of the ranks. Ranks with the same slot hold the same rows of it:
  /// of copies, as tensor parallelism leaves a norm, or of different weights, as experts are.
  std::string slot;
};

/// `clip_grad_norm_` for a front that knows how its gradients lie. `with_slots` is whether any rank
/// may have set a slot, and is the same on all.
at::Tensor clip_local_gradients(const std::vector<LocalGradient>& gradients, double max_norm,
                                const ClipOptions& options, Channel& channel, bool with_slots);

}  // namespace shardkit::optim
