#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace shardkit {

/// Shards, their gradients and optimizer state always keep the parameter's own dtype.
struct MixedPrecision {
  std::optional<at::ScalarType> param_dtype;   ///< Of the gathered floating-point parameters.
  std::optional<at::ScalarType> reduce_dtype;  ///< For summing gradients; by default `param_dtype`.
  std::optional<at::ScalarType> output_dtype;  ///< Floating-point outputs are cast to it.
  bool cast_forward_inputs = true;             ///< Floating-point inputs go to `param_dtype`.
};

/// Lossy collectives for a slow link. Each field is `torch::kInt8`, or left out. Shards, and so
/// optimizers and checkpoints, keep their precision.
struct Compression {
  std::optional<at::ScalarType> weights;    ///< For gathers.
  std::optional<at::ScalarType> gradients;  ///< For reductions.
};

struct ShardOptions {
  /// Whether to free the gathered parameters after forward, and gather them again for backward. By
  /// default all units do but the outermost, whose backward comes next.
  std::optional<bool> reshard_after_forward;
  MixedPrecision mixed_precision;
  /// How many buckets of units are gathered ahead of their turn. The largest in a model counts,
  /// unless the outermost unit's is 0.
  int prefetch = 1;
  /// Parameters that stay unsharded, on each rank's device. Their gradients are not reduced.
  std::vector<at::Tensor> ignored;
  Compression compression;
};

}  // namespace shardkit
