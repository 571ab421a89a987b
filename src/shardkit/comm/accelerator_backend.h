#pragma once

#include "shardkit/comm/connect.h"

namespace shardkit::comm {

/// Makes the device current, and returns how to make communicators on it. Throws if this build has
/// none for it. CMake picks the file that defines it.
BackendFactory use_accelerator(at::Device device);

}  // namespace shardkit::comm
