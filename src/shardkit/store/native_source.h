#pragma once

#include <memory>
#include <string>

#include "shardkit/store/source.h"

namespace shardkit::store {

/// Opens a checkpoint in shardkit's own format. Null if `path` is not a folder that has one.
std::unique_ptr<Source> open_native(const std::string& path, io::FileSystem& files);

}  // namespace shardkit::store
