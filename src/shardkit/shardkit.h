#pragma once

// The whole C++ interface.
#include "shardkit/base/error.h"
#include "shardkit/checkpoint/checkpoint.h"
#include "shardkit/checkpoint/convert.h"
#include "shardkit/checkpoint/manager.h"
#include "shardkit/comm/mesh.h"
#include "shardkit/fsdp/fully_shard.h"
#include "shardkit/optim/clip.h"
#include "shardkit/optim/optimizers.h"
#include "shardkit/state/dicts.h"
