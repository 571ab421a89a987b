#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "shardkit/state/state_dict.h"
#include "shardkit/store/snapshot.h"

namespace shardkit::checkpoint {

/// Whether the tensor's bytes are its elements, row-major, in host memory.
bool is_plain_memory(const at::Tensor& tensor);

/// Host memory for the tensors of one save at a time.
class Staging {
 public:
  /// Copies what storage cannot read in place, or with `copy_all` everything, into memory that is
  /// kept for the next call. The snapshot is valid until then.
  store::Snapshot take(state::StateDict dict, bool copy_all);

  [[nodiscard]] size_t bytes() const { return memory_.defined() ? memory_.nbytes() : 0; }

 private:
  at::Tensor memory_;
  std::vector<at::Tensor> borrowed_;
};

}  // namespace shardkit::checkpoint
