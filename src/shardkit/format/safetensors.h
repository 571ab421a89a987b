#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/dtype.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::format {

/// The format's own limit on the JSON header.
inline constexpr int64_t kMaxSafetensorsHeader = 100'000'000;
/// The header's length comes first, in this many bytes.
inline constexpr int64_t kSafetensorsPrefix = 8;

struct SafetensorsEntry {
  std::string name;
  DType dtype = DType::kUInt8;
  layout::Shape shape;
  int64_t offset = 0;  ///< From the end of the header. Encoding ignores it.

  bool operator==(const SafetensorsEntry&) const = default;
};

struct SafetensorsHeader {
  std::vector<SafetensorsEntry> entries;  ///< In the order of their data.
  std::map<std::string, std::string> metadata;
};

/// Everything that precedes the data, padded to a multiple of 8 bytes. The entries' bytes must
/// follow in order, with no gaps. A dtype that the format lacks is written as pairs of floats, with
/// a last dimension of 2.
std::string encode_safetensors_header(const SafetensorsHeader& header);

/// No less than a tensor adds to the header.
int64_t max_safetensors_entry_bytes(std::string_view name, size_t dimensions);

/// The length of the JSON header, from a file's first 8 bytes. Throws if the file cannot hold it.
int64_t decode_safetensors_length(std::string_view prefix, int64_t file_size);

/// Throws unless the entries fill the `data_size` bytes that follow the header exactly.
SafetensorsHeader decode_safetensors_header(std::string_view json, int64_t data_size);

}  // namespace shardkit::format
