#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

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

}  // namespace shardkit::optim
