#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/store/convert_result.h"

namespace shardkit::checkpoint {

using store::ConvertResult;
using store::Format;

struct ConvertOptions {
  /// By default what the destination's ending implies: safetensors for ".safetensors", torch for
  /// ".pt", ".pth" and ".bin", and otherwise shardkit. An ending such as ".ckpt" or ".tar" needs
  /// it.
  std::optional<Format> format;
  /// Shell globs for the dotted keys to keep, or for their beginnings; by default all.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  /// Taken, with its dot, from the keys that begin so.
  std::string strip_prefix;
  /// For floating-point tensors.
  std::optional<at::ScalarType> dtype;
  /// For the formats that are folders; by default 5 GB.
  std::optional<int64_t> max_file_bytes;
};

/// Copies a checkpoint of any format, in bounded memory. One process calls it. It replaces nothing:
/// the destination must not exist, or be a folder with no checkpoint.
ConvertResult convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options = {});

}  // namespace shardkit::checkpoint
