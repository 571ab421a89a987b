#pragma once

#include <memory>
#include <string>

#include "shardkit/checkpoint/checkpoint.h"
#include "shardkit/store/source.h"

namespace shardkit::checkpoint {

/// Opens a checkpoint once this process's background saves have ended. Every rank must call it.
std::unique_ptr<store::Source> open_source(const std::string& path, const Mesh& mesh);

/// Whether `open_source` has opened a checkpoint directly in this folder, in this process.
bool has_loaded_from(const std::string& folder);

/// `load`, from a checkpoint that is open. Every rank must call it.
LoadResult load_from(const State& state, store::Source& source, const Mesh& mesh,
                     const Options& options);

}  // namespace shardkit::checkpoint
