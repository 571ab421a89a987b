#pragma once

#include <string>

#include "shardkit/format/manifest.h"
#include "shardkit/io/file_system.h"

// A checkpoint with Packing::kDcp has two indexes to the same bytes: the manifest, and DCP's.

namespace shardkit::store {

/// Throws if DCP cannot hold one of the tree's keys or values.
void check_fits_dcp(const format::Value& tree);

/// For a save whose data files are written and which is not committed yet. Writes and syncs one
/// more data file, with the plain values, and DCP's index under the name that `Claim` commits.
void write_dcp_view(io::FileSystem& files, const std::string& folder,
                    const format::Manifest& manifest);

/// If the folder's checkpoint has such a view, reads all of it as DCP would, and throws at damage.
void verify_dcp_view(io::FileSystem& files, const std::string& folder);

}  // namespace shardkit::store
