#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/dtype.h"
#include "shardkit/format/value.h"
#include "shardkit/layout/geometry.h"
#include "shardkit/layout/grid.h"

namespace shardkit::format {

/// The newest. A manifest has the lowest version that can hold it.
inline constexpr int kFormatVersion = 2;
inline constexpr int64_t kMaxManifestBytes = int64_t{1} << 30;
inline constexpr int64_t kMaxCellsPerTensor = int64_t{1} << 22;

/// Every manifest of every version begins with this.
inline constexpr std::string_view kManifestMagic = R"({"format":"shardkit",)";

struct StoredTensor {
  std::string name;
  DType dtype = DType::kFloat32;
  layout::Shape shape;
  /// They cover the tensor exactly. A cell's owner is the number of the data file that holds it.
  /// Cells are numbered from the first grid's on through the last one's.
  std::vector<layout::Grid> grids;

  bool operator==(const StoredTensor&) const = default;
};

/// How a data file holds its pieces.
enum class Packing : uint8_t {
  kSafetensors,
  kDcp,          ///< Each is a torch.save archive, and DCP's index lies beside the manifest.
  kIncremental,  ///< Safetensors, whose index may place a piece in another file.
};

struct FileRecord {
  int64_t size = 0;
  int64_t head_size = 0;  ///< The header and the index.
  uint64_t head_checksum = 0;

  bool operator==(const FileRecord&) const = default;
};

/// What some ranks held of a buffer that differed by rank. The tree has the lowest rank's.
struct RankCopies {
  int64_t tensor = 0;     ///< The buffer's position in `Manifest::tensors`.
  int64_t stack = 0;      ///< The position of a tensor that has a row for each of `ranks`.
  layout::Shape shape;    ///< Of the buffer on those ranks.
  layout::Shape offsets;  ///< Of the box that each row holds.
  std::vector<layout::Range> ranks;

  [[nodiscard]] int64_t rows() const;
  [[nodiscard]] std::optional<int64_t> row_of(int rank) const;
};

/// A plain value that one rank held in place of the tree's.
struct RankValue {
  int rank = 0;
  List path;  ///< Keys and positions from the root.
  Value value;
};

/// Throws if the tree has no such place, or if either value has a tensor.
void put_in_tree(const RankValue& own, Value& tree);

/// "shardkit 0.1.0".
std::string this_release();

/// What manifest.json holds. docs/format.md is the specification.
struct Manifest {
  uint64_t id = 0;  ///< Drawn at random for each save; it is part of each data file's name.
  int world_size = 0;
  std::map<std::string, double> metrics;
  std::map<int64_t, FileRecord> files;
  std::vector<StoredTensor> tensors;
  Value tree;
  std::string writer = this_release();  ///< Empty if a manifest does not say.
  std::vector<RankCopies> rank_copies;
  // How to tell whether another format in the folder is newer: see store/neighbours.h.
  bool retires_dcp = false;
  std::optional<uint64_t> weights_beside;
  Packing packing = Packing::kSafetensors;
  std::vector<RankValue> rank_values;
};

std::string encode_manifest(const Manifest& manifest);

/// Throws unless the text is intact, of a known version and consistent in itself. For a newer
/// version the error is inconclusive, whatever the rest holds.
Manifest decode_manifest(std::string_view text);

/// Checks the version and the checksum, and parses nothing else.
uint64_t decode_manifest_id(std::string_view text);

/// A manifest whose first line, which holds the checksum, is followed by `body`.
std::string seal_manifest(std::string_view body);

}  // namespace shardkit::format
