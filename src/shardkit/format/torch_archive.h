#pragma once

// What torch.save writes: a zip of one pickle and the storages that it refers to. Each item of a
// DCP checkpoint is one too.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/format/pickle.h"
#include "shardkit/format/torch_tensor.h"
#include "shardkit/format/value.h"
#include "shardkit/format/zip.h"

namespace shardkit::format {

struct TorchArchive {
  struct Storage {
    int64_t offset = 0;  ///< From the start of the archive; `bytes` from there lie in it.
    int64_t bytes = 0;
    std::optional<uint32_t> crc;
  };

  Value tree;  ///< Its tensor leaves are positions in `tensors`.
  std::vector<TorchTensor> tensors;
  /// By name. Some may belong to no tensor in the tree, but to an object of an unknown class.
  std::map<std::string, Storage> storages;
  /// False for the older format, and after `torch.serialization.set_crc32_options(False)`.
  bool has_checksums = true;
  /// Equal for archives of the same pickle and storages.
  uint32_t fingerprint = 0;

  /// Reads and checks all but the storages' bytes.
  static TorchArchive parse(const ReadRange& read, int64_t size, ExpansionBudget& budget);
};

/// Writes an archive front to back: the pickle, then storages 0, 1, 2... as the pickle numbers
/// them.
class TorchArchiveWriter {
 public:
  TorchArchiveWriter(ZipWriter::Sink sink, std::string_view pickle);

  void begin_storage(int64_t bytes);
  void append(std::string_view bytes) { zip_.append(bytes); }
  void finish();

 private:
  ZipWriter zip_;
  size_t storages_ = 0;
};

}  // namespace shardkit::format
