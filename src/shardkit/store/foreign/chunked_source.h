#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardkit/format/torch_archive.h"
#include "shardkit/store/foreign/data_files.h"
#include "shardkit/store/foreign/view_reader.h"
#include "shardkit/store/source.h"

namespace shardkit::store::foreign {

/// A stored box of a tensor.
struct Chunk {
  layout::Box box;
  View view;
  /// Until this is cleared, `view.storage` is a torch.save archive that holds the chunk. DCP has
  /// one for each chunk, so a rank looks only into those that it needs.
  bool archived = false;
};

/// What every foreign format comes down to: a tree, and tensors that lie in chunks in files. A
/// format's reader fills one, and `finish` makes the Source.
struct Catalog {
  explicit Catalog(io::FileSystem& system) : file_system(&system), files(system) {}

  /// Returns the leaf to put in the tree.
  format::Value add_tensor(DType dtype, layout::Shape shape, std::vector<Chunk> tensor_chunks);

  /// The state in the torch.save file, of either format, at that place, with its tensors added.
  format::Value add_archive(size_t file, int64_t offset, int64_t length);

  /// Throws unless the chunks of each tensor in the tree cover it.
  std::unique_ptr<Source> finish(std::string format_name, const std::string& path,
                                 format::Value tree) &&;

  io::FileSystem* file_system;
  DataFiles files;
  format::ExpansionBudget budget;
  std::vector<TensorInfo> tensors;
  std::vector<std::vector<Chunk>> chunks;
  /// Those of the archives. `verify` reads them even if no tensor in the tree does.
  std::set<Storage> storages;
  bool has_checksums = true;
  std::vector<std::string> companions;  ///< Like the next two, as in Source::Contents.
  bool shapes_are_inferred = false;
  std::string doubt;
};

}  // namespace shardkit::store::foreign
