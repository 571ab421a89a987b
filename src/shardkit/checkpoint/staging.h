#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <future>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "shardkit/checkpoint/arena.h"
#include "shardkit/io/file_system.h"
#include "shardkit/state/state_dict.h"
#include "shardkit/store/snapshot.h"
#include "shardkit/tensor/tripwire.h"

namespace shardkit::checkpoint {

/// The copies that a `Staging` holds, for another to take its own from.
struct StagedCopies {
  struct Copy {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  ///< So that no other gets its address.
    std::vector<int64_t> identity;                      ///< The tensor's place, form and version.
    const std::byte* data;
  };

  std::vector<Copy> copies;
  std::shared_ptr<void> owner;
  std::shared_future<void> ready;
};

struct StagingOptions {
  /// Otherwise only what storage cannot read in place is copied.
  bool copy_all = false;
  /// All that is not sharded may differ by rank, as buffers always may.
  bool may_differ = false;
  /// Gives the memory for a state that lies on the CPU. With it, the copies can be lent.
  std::function<io::MutableBytes(int64_t size)> reserve;
  /// Tensors that it has are taken from there, by `finish_copies`.
  std::shared_ptr<const StagedCopies> earlier;
};

/// Host memory for the tensors of one save at a time.
class Staging {
 public:
  /// Copies into memory that is kept for the next call. The snapshot is valid until then.
  store::Snapshot take(state::StateDict dict, const StagingOptions& options);
  /// Copies from an accelerator are only ordered by `take`, so that later writes come after them.
  /// With `copy_all` they run beside all other work. This waits for them, on any thread.
  void finish_copies();
  /// For a snapshot that will not be used.
  void return_earlier() {
    earlier_.reset();
    deferred_.clear();
  }

  /// `owner` keeps the memory, and `ready` follows `finish_copies`.
  std::shared_ptr<const StagedCopies> lend(std::shared_ptr<void> owner,
                                           std::shared_future<void> ready);

 private:
  Arena memory_;
  std::vector<at::Tensor> borrowed_;
  std::vector<tensor::Mark> downloads_;
  std::list<tensor::Reading> readings_;
  std::vector<StagedCopies::Copy> to_lend_;
  std::shared_ptr<const StagedCopies> earlier_;
  std::vector<std::pair<io::Bytes, std::byte*>> deferred_;
};

}  // namespace shardkit::checkpoint
