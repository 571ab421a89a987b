#pragma once

// Each writes all that a source holds, by way of StagedFiles, and returns the keys of the entries
// that its format has no place for.

#include <string>
#include <vector>

#include "shardkit/store/save.h"
#include "shardkit/store/source.h"

namespace shardkit::store::foreign {

/// A folder for `torch.distributed.checkpoint.load`. It has no place for empty mappings.
std::vector<std::string> write_dcp(const std::string& folder, Source& source,
                                   const CopyOptions& options);

/// One file if the path ends in ".safetensors", and otherwise a folder for `from_pretrained`. It
/// has no place for anything but tensors.
std::vector<std::string> write_safetensors(const std::string& path, Source& source,
                                           const CopyOptions& options);

/// A file for `torch.load`.
void write_torch_save(const std::string& path, Source& source, const CopyOptions& options);

}  // namespace shardkit::store::foreign
