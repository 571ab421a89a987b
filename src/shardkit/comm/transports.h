#pragma once

// The channels and transports that `connect` chooses among.

#include <memory>

#include "shardkit/comm/collectives.h"
#include "shardkit/comm/shm_channel.h"

namespace shardkit::comm {

/// A channel over a Gloo communicator of its own. Every member of `peers` must call it. Those in
/// `everybody` answer its roll calls.
std::shared_ptr<Channel> open_gloo_channel(const Peers& peers, const Peers& everybody);

/// For CPU ranks on one host. Each unsharded parameter lies once per replica in shared memory. A
/// rank publishes its shard by copying it there, and a gather then moves nothing. A reduction
/// copies each gradient row once, to its owner in each replica.
std::shared_ptr<Transport> make_shm_transport(std::shared_ptr<ShmChannel> channel,
                                              const Connection& connection);

/// For any number of hosts and any device. A bucket of gathers is one exchange within the replica;
/// a bucket of reductions is one for each reduce dtype, and on a hybrid mesh one more across the
/// replicas. Every rank must call it. If `within_replica` is null, it is connected over c10d.
std::shared_ptr<Transport> make_c10d_transport(const Connection& connection,
                                               std::unique_ptr<ShardCollectives> within_replica);

/// Collectives within this rank's replica that use shared memory inside a host and Gloo between
/// hosts, so that a byte crosses the network once for each host and not once for each rank.
///
/// Every rank of the mesh must call it. All get null unless each replica lies on its hosts in runs
/// of one length, two or more, and those ranks can share memory.
std::unique_ptr<ShardCollectives> connect_host_collectives(const Connection& connection,
                                                           Channel& mesh_channel);

}  // namespace shardkit::comm
