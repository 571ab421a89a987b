#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "shardkit/comm/peers.h"

namespace shardkit::comm {

/// Connects a new Gloo communicator. Every member of `peers` must call it.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const Peers& peers);

}  // namespace shardkit::comm
