#pragma once

#include <ATen/core/Tensor.h>

#include <list>
#include <vector>

#include "shardkit/checkpoint/arena.h"
#include "shardkit/state/state_dict.h"
#include "shardkit/store/snapshot.h"
#include "shardkit/tensor/tripwire.h"

namespace shardkit::checkpoint {

/// Host memory for the tensors of one save at a time.
class Staging {
 public:
  /// Copies what storage cannot read in place, or with `copy_all` everything, into memory that is
  /// kept for the next call. The snapshot is valid until then. With `may_differ`, all that is
  /// not sharded may differ by rank, as buffers always may.
  store::Snapshot take(state::StateDict dict, bool copy_all, bool may_differ);
  /// Copies from an accelerator are only ordered by `take`, so that later writes come after them.
  /// With `copy_all` they run beside all other work. This waits for them, on any thread.
  void wait_for_devices();

 private:
  Arena memory_;
  std::vector<at::Tensor> borrowed_;
  std::vector<tensor::Mark> downloads_;
  std::list<tensor::Reading> readings_;
};

}  // namespace shardkit::checkpoint
