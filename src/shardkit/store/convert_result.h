#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardkit::store {

enum class Format : uint8_t {
  kShardkit,
  kDcp,
  kSafetensors,  ///< One file if the path ends in ".safetensors", or else a Hugging Face folder.
  kTorch,        ///< A file for `torch.load`.
};

/// What was written, and what the caller should tell the user.
struct ConvertResult {
  Format format = Format::kShardkit;
  int64_t tensors = 0;
  int64_t bytes = 0;
  /// The keys that the format has no place for: plain values in safetensors, empty mappings in DCP.
  /// Also "(metrics)", and the paths of files that a framework keeps beside a DCP checkpoint.
  std::vector<std::string> left_out;
  /// The tensors with finite elements that became infinite in the new dtype.
  std::vector<std::string> overflowed;
};

}  // namespace shardkit::store
