#pragma once

// The JSON that ties several safetensors files into one checkpoint.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "shardkit/layout/geometry.h"

namespace shardkit::format {

inline constexpr int64_t kMaxWeightIndexBytes = 100'000'000;

/// From a tensor's name to its file, which is never outside the folder.
using WeightMap = std::map<std::string, std::string>;

// A file such as model.safetensors.index.json.
WeightMap decode_weight_index(std::string_view json);
int64_t decode_total_bytes(std::string_view json);  ///< 0 if it does not say.
std::string encode_weight_index(const WeightMap& files, int64_t total_bytes);

/// The key in a safetensors file's metadata under which DCP says where its shards belong.
inline constexpr std::string_view kShardingInfoKey = "DCP_SHARDING_INFO";

/// From a tensor's name to the offsets of the file's shard of it.
std::map<std::string, layout::Shape> decode_sharding_info(std::string_view json);

}  // namespace shardkit::format
