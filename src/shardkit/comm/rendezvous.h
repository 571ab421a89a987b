#pragma once

#include <chrono>

#include "shardkit/comm/environment.h"
#include "shardkit/comm/peers.h"

namespace shardkit::comm {

/// Connects to the job's TCPStore, or starts it, and returns all ranks, for `connect`.
/// Every rank must call it. The connection lasts as long as the process.
Peers meet(const Launch& launch, std::chrono::milliseconds timeout);

}  // namespace shardkit::comm
