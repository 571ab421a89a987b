#pragma once

#include <memory>

#include "shardkit/comm/shm_channel.h"
#include "shardkit/comm/transport.h"

namespace shardkit::comm {

/// For CPU ranks on one host. Each unsharded parameter lies once per replica in shared memory. A
/// rank publishes its shard by copying it there, and a gather then moves nothing. A reduction
/// copies each gradient row once, to its owner in each replica.
std::shared_ptr<Transport> make_shm_transport(std::shared_ptr<ShmChannel> channel,
                                              Position position);

}  // namespace shardkit::comm
