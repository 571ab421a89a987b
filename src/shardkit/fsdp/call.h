#pragma once

#include <memory>
#include <vector>

#include "shardkit/fsdp/unit.h"

namespace shardkit::fsdp {

/// One call of a unit. The graph that the call builds keeps it for backward.
struct Call {
  std::weak_ptr<Unit> unit;
  std::weak_ptr<Unit> root;
  // On the engine's clock. The calls inside this one lie between the two.
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t first_node = 0;  ///< Autograd's sequence number at the beginning.

  struct Use {
    std::weak_ptr<ParamGroup> group;
    /// It was the first call in its forward to use the group. That one is the last in backward, and
    /// so the one to reduce.
    bool first = false;
    /// An earlier forward had left the group unsharded, and its loss may have used it.
    bool unsharded_before = false;
  };
  std::vector<Use> uses;
};

/// A call whose forward or backward is running. It keeps its unit alive and its groups pinned.
struct RunningCall {
  void pin(bool with_gradients) {
    for (const Call::Use& use : call->uses) {
      std::shared_ptr<ParamGroup> group = use.group.lock();
      if (!group) fail("backward: a unit that shared a weight with this one has been deleted");
      if (with_gradients) group->root = call->root;
      group->unsharded.pin(with_gradients);
      groups.push_back(std::move(group));
    }
  }

  void unpin() const {
    for (const auto& group : groups) {
      group->unsharded.end_hold();
      group->unsharded.unpin();
    }
  }

  std::shared_ptr<Call> call;
  std::shared_ptr<Unit> unit;
  Groups groups;
  int task = -1;  ///< In backward, autograd's graph task.
};

/// What a front found in the result of a call.
struct Outputs {
  std::vector<at::Tensor> tensors;
  bool may_hide_more = false;   ///< It holds something that the front cannot look into.
  bool stay_unsharded = false;  ///< Another module of the unit is about to be called.
};

}  // namespace shardkit::fsdp
