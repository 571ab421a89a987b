#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "shardkit/format/data_file.h"
#include "shardkit/store/open_files.h"

namespace shardkit::store {

/// Visits the cells of a tensor that meet `box`, as (grid, cell in the grid, cell number, owner).
template <typename Visit>
void for_each_stored_cell(const format::StoredTensor& tensor, const layout::Box& box,
                          const Visit& visit) {
  int64_t first = 0;
  for (const layout::Grid& grid : tensor.grids) {
    grid.for_each_cell(box,
                       [&](int64_t cell, int64_t file) { visit(grid, cell, first + cell, file); });
    first += grid.cell_count();
  }
}

/// Finds where the cells of a checkpoint lie, from the heads of the data files that it is asked
/// about. For one thread at a time.
class PieceIndex {
 public:
  /// A data file whose size and head have been checked.
  struct File {
    int64_t number = 0;
    std::string path;
    format::FileRecord record;
    std::vector<format::StoredPiece> pieces;  ///< Sorted by id. Empty if it is only inherited from.
  };

  struct Location {
    const File* file;
    const format::StoredPiece* piece;
  };

  /// It does not use the manifest's tree.
  PieceIndex(std::string folder, format::Manifest manifest, io::FileSystem& files);

  [[nodiscard]] const format::Manifest& manifest() const { return manifest_; }

  /// `owner` is the file that the manifest names for the cell. Valid until `forget`.
  Location find(format::CellId cell, int64_t owner);
  Location locate(const File& owner, const format::StoredPiece& piece);
  /// Errors name `tensor`, which needs the file.
  const File& owner_file(int64_t number, int64_t tensor);
  /// Starts to fetch the heads of these files.
  void prefetch_heads(std::span<const int64_t> numbers);
  void forget();

  /// Valid until the next call.
  const io::ReadableFile& open(const File& file);

 private:
  [[nodiscard]] File describe(int64_t number) const;
  File read_head(int64_t number, int64_t tensor, bool with_index);

  std::string folder_;
  format::Manifest manifest_;
  io::FileSystem* files_;
  OpenFiles open_files_;
  std::map<int64_t, File> owners_;
  std::map<int64_t, File> inherited_;
};

}  // namespace shardkit::store
