#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/checked.h"
#include "shardkit/format/manifest.h"
#include "shardkit/format/torch_archive.h"

// A data file is written in one pass:
//
//   header | index | pieces | block checksums
//   '---- head ---'
//
// The manifest holds the head's checksum; each block of each piece has one at the end of the file.
// By its Packing, the file is valid safetensors, or each piece has an envelope that DCP can read.

namespace shardkit::format {

inline constexpr int64_t kChecksumBytes = 8;
inline constexpr int64_t kMaxBlockBytes = int64_t{1} << 16;

/// Names one cell of one of the manifest's tensors.
struct CellId {
  int64_t tensor = 0;
  int64_t cell = 0;

  auto operator<=>(const CellId&) const = default;
};

/// Where a cell lies in its data file.
struct StoredPiece {
  CellId id;
  int64_t offset = 0;
  int64_t size = 0;
  int64_t block_size = 0;  ///< The last block may be shorter.
  int64_t checksums_offset = 0;
  /// With Packing::kIncremental: the other data file to which the offsets refer.
  std::optional<int64_t> inherited_from;

  [[nodiscard]] int64_t blocks() const { return ceil_div(size, block_size); }

  bool operator==(const StoredPiece&) const = default;
};

struct DataFileHead {
  std::string bytes;
  FileRecord record;
  std::vector<StoredPiece> pieces;  ///< In the order in which their bytes must follow.
  /// With Packing::kDcp, one for each piece.
  std::vector<std::shared_ptr<const TensorEnvelope>> envelopes;
};

/// No less than a data file takes apart from what its pieces add.
inline constexpr int64_t kMaxDataFileOverhead = 384;

/// No less than a tensor adds to a data file as one piece, with its entries and checksums.
int64_t max_piece_bytes(const StoredTensor& tensor);

/// Lays out the data file `number` of the save `id`, holding `cells`. With Packing::kIncremental
/// its index also lists the `inherited` pieces.
DataFileHead encode_data_file_head(uint64_t id, int64_t number,
                                   std::span<const StoredTensor> tensors, std::vector<CellId> cells,
                                   Packing packing = Packing::kSafetensors,
                                   std::span<const StoredPiece> inherited = {});

/// Throws unless `head` is the one that `record` describes.
void check_data_file_head(std::string_view head, const FileRecord& record);

/// The pieces of data file `number`, in the order of its index. Throws unless `head` is the one
/// that `record` describes and its index agrees with the manifest.
std::vector<StoredPiece> decode_data_file_head(std::string_view head, int64_t number,
                                               const FileRecord& record,
                                               std::span<const StoredTensor> tensors,
                                               Packing packing = Packing::kSafetensors);

/// What a file stores for the block at `offset`. It depends on the head, which holds the save's id,
/// so intact bytes from another place, file or save do not pass.
uint64_t block_checksum(std::span<const std::byte> block, int64_t offset, uint64_t head_checksum);

}  // namespace shardkit::format
