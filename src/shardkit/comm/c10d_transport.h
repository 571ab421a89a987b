#pragma once

#include <memory>

#include "shardkit/comm/collectives.h"
#include "shardkit/comm/transport.h"

namespace shardkit::comm {

/// For any number of hosts and any device. A bucket of gathers is one exchange within the replica;
/// a bucket of reductions is one for each reduce dtype, and on a hybrid mesh one more across the
/// replicas. Every rank must call it. If `within_replica` is null, it is connected over c10d.
std::shared_ptr<Transport> make_c10d_transport(const Connection& connection,
                                               std::unique_ptr<ShardCollectives> within_replica);

}  // namespace shardkit::comm
