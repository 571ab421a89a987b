#pragma once

// Choosing the address at which other ranks can reach this one.

#include <string>

#include "shardkit/comm/peers.h"

namespace shardkit::comm {

/// Tells the others where this rank is. Every member of `peers` must call it.
void announce_address(const Peers& peers);

/// Call it once all members have announced theirs. It is a loopback address only if no member is
/// known to be on another host.
std::string choose_address(const Peers& peers);

/// The address that Gloo takes: the first of the first interface in GLOO_SOCKET_IFNAME, or else the
/// chosen one. Throws if that interface has none.
std::string listening_address(const Peers& peers);

}  // namespace shardkit::comm
