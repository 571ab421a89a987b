#pragma once

#include <memory>

#include "shardkit/base/channel.h"
#include "shardkit/comm/peers.h"

namespace shardkit::comm {

/// A channel over a Gloo communicator of its own. Every member of `peers` must call it. Those in
/// `everybody` answer its roll calls.
std::shared_ptr<Channel> open_gloo_channel(const Peers& peers, const Peers& everybody);

}  // namespace shardkit::comm
