#pragma once

// A slot is a file that holds one rank's data file of one snapshot, and is written over and over:
//
//   label, in one page | tensors' bytes, in any order | the rest of the data file | extents |
//   manifest
//
// The extents say where the data file's bytes lie. Only rank 0's slots have the manifest. The label
// is cleared first and written last. Slots serve a job's own restarts, and are no stable format.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardkit/io/file_system.h"

namespace shardkit::store::local {

struct SlotName {
  int64_t is_copy = 0;  ///< Of a rank on another host.
  int64_t index = 0;    ///< That rank's position on its host.
  int64_t side = 0;     ///< 0 or 1: each rank's snapshots take two slots in turn.

  [[nodiscard]] std::string path(const std::string& folder) const;
  static std::vector<SlotName> list(const std::string& folder);
};

/// Which part of which snapshot.
struct Label {
  uint64_t id = 0;
  uint64_t attempt = 0;  ///< See lineage.h.
  int64_t sequence = 0;  ///< It rises within an attempt.
  int64_t step = 0;
  int64_t rank = 0;
  int64_t world_size = 0;
};

/// Makes a folder that only this user can enter, and its parents. Throws if it is someone else's.
void make_private_folder(const std::string& path);

/// Keeps the file mapped, so that writing it again costs one copy. For one thread at a time.
class SlotWriter {
 public:
  /// Takes the side that does not hold the snapshot `keep`, and clears its label. The memory is
  /// backed by the file system, and stays valid until that side is taken again.
  io::MutableBytes begin(const std::string& folder, SlotName pair, uint64_t keep, int64_t size);
  /// `data_file` is in parts. Those that do not lie in that memory are appended.
  void seal(const Label& label, std::span<const io::Bytes> data_file, std::string_view manifest);

 private:
  struct Side {
    std::string path;
    uint64_t inode = 0;
    std::shared_ptr<std::byte> mapping;
    int64_t size = 0;
  };

  std::array<Side, 2> sides_;
  Side* begun_ = nullptr;
};

/// The data file in a slot that has been sealed.
class SlotReader final : public io::ReadableFile {
 public:
  /// Null if the slot is missing, is being written, or has a damaged label.
  static std::unique_ptr<SlotReader> open(const std::string& path);

  [[nodiscard]] const Label& label() const { return label_; }
  [[nodiscard]] std::string read_manifest() const;

  [[nodiscard]] int64_t size() const override { return starts_.back(); }
  void read_scattered(int64_t offset, std::span<const io::MutableBytes> buffers) const override;
  void inspect(int64_t offset, int64_t length,
               const std::function<void(io::Bytes)>& look) const override;

 private:
  /// Where the byte at `offset` lies, with those that follow it there.
  [[nodiscard]] io::ByteRange locate(int64_t offset) const;

  std::unique_ptr<io::ReadableFile> file_;
  Label label_;
  io::ByteRange manifest_;
  std::vector<io::ByteRange> extents_;
  std::vector<int64_t> starts_ = {0};  ///< Of each extent in the data file, and then its size.
};

}  // namespace shardkit::store::local
