#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shardkit/format/data_file.h"
#include "shardkit/io/file_system.h"

// An incremental save takes over data files of an earlier checkpoint, its base, by giving them a
// name in its own folder. Each rank decides for itself, by the contents.

namespace shardkit::store {

/// A cell that this rank is to store.
struct OwnCell {
  format::CellId id;
  layout::Box box;
  io::Bytes bytes;
};

/// A save whose data files are being written.
struct Heir {
  std::string folder;
  uint64_t id = 0;
  std::span<const format::StoredTensor> tensors;
  int rank = 0;
  int world_size = 0;

  /// The number for this rank's nth further file. The ranks' own files have the lowest.
  [[nodiscard]] int64_t further_file(size_t n) const {
    return rank + (static_cast<int64_t>(n + 1) * world_size);
  }
};

struct Inheritance {
  std::map<int64_t, format::FileRecord> files;  ///< Now in the heir's folder, and verified.
  std::vector<format::StoredPiece> pieces;      ///< The cells that they hold.
  /// Cells that must be written though they did not change. They deserve a file of their own, which
  /// the next save can take over.
  std::vector<format::CellId> unchanged;
  std::vector<format::CellId> changed;
  std::string trouble;  ///< Why a file could not be taken over, if that failed for any.
};

/// Whatever is wrong with the base only leaves more to write.
Inheritance inherit(io::FileSystem& files, const std::string& base, const Heir& heir,
                    std::span<const OwnCell> cells);

}  // namespace shardkit::store
