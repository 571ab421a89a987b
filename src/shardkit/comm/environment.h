#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "shardkit/comm/mesh.h"
#include "shardkit/comm/transport.h"

namespace shardkit::comm {

/// What a launcher tells a process.
struct Launch {
  int rank = 0;
  int size = 1;
  std::string master_host;
  uint16_t master_port = 0;
  bool launcher_hosts_store = false;  ///< Otherwise rank 0 does.
};

/// Reads the variables of torchrun and `shardkit run`, Open MPI, MPICH or Slurm, in that order.
Launch read_launch();

/// Which of the `visible` GPUs is this rank's: its number on its host, modulo their count, since a
/// scheduler may show each rank only its own.
int own_device_index(int visible);

/// SHARDKIT_TRANSPORT.
TransportKind default_transport();
/// SHARDKIT_TIMEOUT, or else `fallback`.
std::chrono::milliseconds default_timeout(
    std::chrono::milliseconds fallback = std::chrono::minutes(10));

/// Completes and checks the shape of a mesh, in which a 0 is yet to be worked out.
Position arrange(int rank, int size, int replicas, int shards);

/// The variable's value; empty if it is not set.
std::string environment_variable(const char* name);

}  // namespace shardkit::comm
