#pragma once

#include <cstdint>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "shardkit/comm/peers.h"

namespace shardkit::comm {

enum class GlooSockets : uint8_t {
  kToAll,
  /// Two ranks connect at their first message. Until both have begun it, the first blocks and
  /// cannot be interrupted.
  kOnFirstUse,
};

/// Makes a new Gloo communicator. Every member of `peers` must call it.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Peers& peers,
                                                    GlooSockets sockets = GlooSockets::kToAll);

}  // namespace shardkit::comm
