#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shardkit/base/channel.h"

namespace shardkit::optim {

struct ClipOptions {
  double norm_type = 2;  ///< Positive; it may be infinity.
  bool error_if_nonfinite = false;
};

/// Scales the gradients so that their norm, over all ranks, is at most `max_norm`, and returns the
/// norm that they had. Parameters that are not sharded count once, by rank 0's gradient. Every rank
/// of the shards' mesh must call it.
at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                           const ClipOptions& options = {});

/// A gradient as a plain tensor, and whether this rank is the one to count these elements.
struct LocalGradient {
  at::Tensor values;
  bool counted = true;
};

/// The same for a front that knows how its gradients lie.
at::Tensor clip_local_gradients(const std::vector<LocalGradient>& gradients, double max_norm,
                                const ClipOptions& options, Channel& channel);

}  // namespace shardkit::optim
