#pragma once

// The whole C++ interface.
#include "shardkit/base/error.h"
#include "shardkit/comm/mesh.h"
#include "shardkit/fsdp/fully_shard.h"
#include "shardkit/optim/clip.h"
#include "shardkit/optim/optimizers.h"
