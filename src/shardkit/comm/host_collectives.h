#pragma once

#include <memory>

#include "shardkit/base/channel.h"
#include "shardkit/comm/collectives.h"

namespace shardkit::comm {

/// Collectives within this rank's replica that use shared memory inside a host and Gloo between
/// hosts, so that a byte crosses the network once for each host and not once for each rank.
///
/// Every rank of the mesh must call it. All get null unless each replica lies on its hosts in runs
/// of one length, two or more, and those ranks can share memory.
std::unique_ptr<ShardCollectives> connect_host_collectives(const Connection& connection,
                                                           Channel& mesh_channel);

}  // namespace shardkit::comm
