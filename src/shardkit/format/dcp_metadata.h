#pragma once

// The .metadata file of a PyTorch Distributed Checkpoint.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/dtype.h"
#include "shardkit/format/value.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::format {

/// One torch.save archive within a data file.
struct DcpItem {
  layout::Box box;   ///< The part of a tensor that it holds. Unused for other values.
  std::string file;  ///< Relative to the checkpoint's folder, and never outside it.
  int64_t offset = 0;
  int64_t length = 0;

  bool operator==(const DcpItem&) const = default;
};

struct DcpEntry {
  std::string key;
  /// Where it lay in the nested state: strings for mappings, integers for lists. Joined with dots
  /// they give `key`.
  List path;
  std::optional<DType> dtype;  ///< Only a tensor has one.
  layout::Shape shape;
  /// A tensor's chunks, or the one item of another value. Decoding drops empty chunks.
  std::vector<DcpItem> items;

  bool operator==(const DcpEntry&) const = default;
};

/// The entries in the order of the saved state. Whether chunks cover their tensor is not checked.
std::vector<DcpEntry> decode_dcp_metadata(std::string bytes);

std::string encode_dcp_metadata(const std::vector<DcpEntry>& entries);

/// Adds a save's id and a checksum, as a string that the pickle pushes first and pops again. So
/// PyTorch never sees them, and an index that it rewrites has none. Decoding checks the checksum.
std::string stamp_dcp_metadata(std::string_view bytes, uint64_t id);
inline constexpr int64_t kDcpStampBytes = 50;
/// The id in an index that begins with these bytes, if it has one.
std::optional<uint64_t> stamped_id(std::string_view start);

/// Exactly Python's `str(value)`, for a string, None, a bool, a 64-bit integer, a float, or a tuple
/// of these whose strings are printable ASCII with no quote or backslash. Otherwise nothing.
std::optional<std::string> python_str(const Value& value);

/// Joins a path as DCP does.
std::string dcp_key(const List& path);

}  // namespace shardkit::format
