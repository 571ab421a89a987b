#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardkit/io/file_system.h"

// Which snapshots belong to a run. Their steps cannot tell, since a run may be rolled back or begun
// again, and a host may return with what it held long ago.

namespace shardkit::store::local {

/// It lies in the run's root, and is replaced whenever a job begins to write, goes back or saves.
struct Lineage {
  uint64_t attempt = 0;  ///< Drawn at random. The snapshots since then carry it.
  uint64_t base = 0;     ///< The id of the snapshot that the attempt resumed from, or 0.
  int64_t saved_step =
      -1;  ///< The newest in the root. If that is taken away, the run was rolled back.
};

/// Nothing if there is none, or it is damaged.
std::optional<Lineage> read_lineage(io::FileSystem& files, const std::string& root);
/// Both are atomic and durable.
void write_lineage(io::FileSystem& files, const std::string& root, const Lineage& lineage);
void remove_lineage(io::FileSystem& files, const std::string& root);

}  // namespace shardkit::store::local
