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
  void skip_storage(uint32_t crc) { zip_.skip_entry(crc); }
  void finish();

 private:
  ZipWriter zip_;
  size_t storages_ = 0;
};

/// The bytes that make a tensor's row-major elements an archive of that tensor.
class TensorEnvelope {
 public:
  TensorEnvelope(DType dtype, const layout::Shape& shape);

  [[nodiscard]] const std::string& before() const { return before_; }
  [[nodiscard]] int64_t after_size() const { return after_size_; }
  /// `crc` is the `zip_crc` of the elements.
  [[nodiscard]] std::string after(uint32_t crc) const { return write(crc).substr(before_.size()); }

 private:
  [[nodiscard]] std::string write(std::optional<uint32_t> crc) const;

  std::string pickle_;
  int64_t bytes_;
  std::string before_;
  int64_t after_size_;
};

}  // namespace shardkit::format
