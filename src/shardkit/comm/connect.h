#pragma once

#include <functional>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "shardkit/comm/mesh_state.h"
#include "shardkit/comm/peers.h"

namespace shardkit::comm {

/// Makes a communicator for the engine alone. Every member of `peers` calls it.
using BackendFactory = std::function<c10::intrusive_ptr<c10d::Backend>(const Peers& peers)>;

struct Connection {
  Peers peers;  ///< Its store may hold what earlier connections left, also of dead processes.
  Position position;
  TransportKind kind = TransportKind::kAuto;
  at::Device device = at::kCPU;
  /// For a device that Gloo does not serve well. Its own collectives are used.
  BackendFactory make_backend;
  /// The other ranks do not exist, as with torch's fake process group. For measuring one rank.
  bool simulated = false;
  /// False for ranks that only agree, as on a checkpoint. They get no transport, which would cost
  /// each a socket to every other.
  bool trains = true;
};

/// Chooses the transport and connects it. Every rank must call it.
std::shared_ptr<MeshState> connect(Connection connection);

}  // namespace shardkit::comm
