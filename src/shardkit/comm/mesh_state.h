#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "shardkit/base/channel.h"
#include "shardkit/comm/mesh.h"
#include "shardkit/comm/transport.h"

namespace shardkit::fsdp {
class Engine;
}

namespace shardkit::checkpoint {
class Saver;
}

namespace shardkit::comm {

/// What the copies of a Mesh share.
struct MeshState {
  Position position;
  at::Device device = at::kCPU;
  std::string_view transport_name = "c10d";
  std::chrono::milliseconds timeout{0};  ///< How long a rank waits for the others.
  /// Where other hosts can reach this rank over plain TCP. Empty if they must not.
  std::function<std::string()> address = [] { return std::string(); };
  std::shared_ptr<Channel> channel;
  std::shared_ptr<Transport> transport;  ///< Null if the ranks do not train.
  /// Opens another channel between the same ranks. Every rank must call it.
  std::function<std::shared_ptr<Channel>()> open_channel;

  // Later layers keep here what must be made, and end, on all ranks together.
  std::shared_ptr<fsdp::Engine> engine;
  std::shared_ptr<checkpoint::Saver> saver;
};

/// The oldest living mesh from the environment, or a new one. Every rank must call it.
Mesh default_mesh();

}  // namespace shardkit::comm
