#pragma once

#include <memory>

#include "shardkit/comm/connect.h"
#include "shardkit/comm/transport.h"

namespace shardkit::comm {

/// For any number of hosts and any device. A gather is one collective within the replica; a
/// reduction is one for each reduce dtype, and on a hybrid mesh one more across the replicas. Every
/// rank must call it.
std::shared_ptr<Transport> make_c10d_transport(const Connection& connection);

}  // namespace shardkit::comm
