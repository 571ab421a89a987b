#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shardkit/store/convert_result.h"
#include "shardkit/store/entries.h"
#include "shardkit/store/source.h"

namespace shardkit::store {

/// "shardkit", "dcp", "safetensors" or "torch", as `Source::format_name` has them.
std::string_view format_name(Format format);
/// Throws, with the list, for any other name.
Format format_from_name(std::string_view name);

/// checkpoint::ConvertOptions, which describes the first four, without torch's types.
struct ConvertOptions {
  std::optional<Format> format;
  Selection selection;
  std::optional<DType> dtype;
  std::optional<int64_t> max_file_bytes;
  /// Counts the bytes of the tensors written.
  Progress progress;
  io::FileSystem* files = &io::default_file_system();
};

/// Copies the checkpoint at `source`, of any format, to `destination`. One process calls it; memory
/// does not grow with the size of the tensors.
///
/// It replaces nothing: the destination must not exist, or be a folder that holds no checkpoint.
/// After a crash or an error, the destination holds the whole copy or no checkpoint.
ConvertResult convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options = {});

}  // namespace shardkit::store
