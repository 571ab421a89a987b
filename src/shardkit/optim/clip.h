#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shardkit/comm/mesh.h"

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

namespace torch::nn::utils {

/// LibTorch's own overloads would take one rank's shards for the whole model.
inline double clip_grad_norm_(const shardkit::Shards& parameters, double max_norm,
                              double norm_type = 2, bool error_if_nonfinite = false) {
  return shardkit::optim::clip_grad_norm_(parameters, max_norm, {norm_type, error_if_nonfinite})
      .item<double>();
}

}  // namespace torch::nn::utils
