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

/// The address that Gloo takes for this name: the interface's first. Throws if it has none.
std::string address_of_interface(const std::string& name);

}  // namespace shardkit::comm
