#pragma once

// DCP's sharded safetensors files record neither a tensor's whole shape nor how many ranks saved
// them. A folder that lacks the last rank's files can be, byte for byte, the folder of a smaller
// model that one rank fewer saved.

#include <string>

#include "shardkit/store/foreign/chunked_source.h"

namespace shardkit::store::foreign {

/// Why the files at `parts` may not be all that were saved in `folder`, and what to do about it.
/// Empty if a shards.json beside them shows that they are. Throws if it shows that they are not.
/// `catalog` has their tensors.
std::string suspect_lost_ranks(const std::string& folder, const std::vector<std::string>& parts,
                               const Catalog& catalog);

}  // namespace shardkit::store::foreign
