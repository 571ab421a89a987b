#pragma once

#include "shardkit/comm/mesh.h"

namespace shardkit::testing {

/// All ranks, in one row. Every rank runs every test, in the same order.
const Mesh& world();

}  // namespace shardkit::testing
