#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shardkit/base/dtype.h"
#include "shardkit/io/file_system.h"
#include "shardkit/store/convert_result.h"
#include "shardkit/store/progress.h"
#include "shardkit/store/selection.h"

namespace shardkit::store {

/// "shardkit", "dcp", "safetensors" or "torch", as `Source::format_name` has them.
std::string_view format_name(Format format);
/// Throws, with the list, for any other name.
Format format_from_name(std::string_view name);

struct ConvertOptions {
  /// By default what the destination's ending implies: safetensors for ".safetensors", torch for
  /// ".pt", ".pth" and ".bin", and otherwise shardkit. It is required for an ending that suggests
  /// something else, such as ".ckpt" or ".safetensors/".
  std::optional<Format> format;
  /// A pattern or a prefix that matches nothing is an error.
  Selection selection;
  /// For floating-point tensors: float16, bfloat16, float32 or float64. Others keep theirs.
  std::optional<DType> dtype;
  /// For the formats that are folders; by default 5 GB. A larger tensor gets a file to itself.
  std::optional<int64_t> max_file_bytes;
  /// Counts the bytes of the tensors written.
  Progress progress;
  io::FileSystem* files = &io::posix_file_system();
};

/// Copies the checkpoint at `source`, of any format, to `destination`. One process calls it; memory
/// does not grow with the size of the tensors.
///
/// It replaces nothing: the destination must not exist, or be a folder that holds no checkpoint.
/// After a crash or an error, the destination holds the whole copy or no checkpoint.
ConvertResult convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options = {});

}  // namespace shardkit::store
