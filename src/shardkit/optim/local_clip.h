#pragma once

#include <string>
#include <vector>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/optim/clip.h"

namespace shardkit::optim {

/// A gradient as a plain tensor, and whether this rank is the one to count these elements.
struct LocalGradient {
  at::Tensor values;
  bool counted = true;
  /// For a parameter whose mesh lacks some ranks: names it, and which of its shards this is. Ranks
  /// with one slot may hold copies (a norm under tensor parallelism) or other weights (experts).
  std::string slot;
};

/// `clip_grad_norm_` for a front that knows how its gradients lie. `with_slots` is whether any rank
/// may have set a slot, and is the same on all. `mesh` is null for one process.
at::Tensor clip_local_gradients(const std::vector<LocalGradient>& gradients, double max_norm,
                                const ClipOptions& options, const comm::MeshState* mesh,
                                bool with_slots);

}  // namespace shardkit::optim
