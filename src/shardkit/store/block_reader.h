#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardkit/format/data_file.h"
#include "shardkit/io/file_system.h"

namespace shardkit::store {

/// Reads byte ranges of one data file's pieces, and verifies the blocks that it touches.
///
/// Neighbouring blocks form a batch, which takes one call for the data and one for the checksums,
/// and is hashed while it is still in cache. A block that is wanted whole goes straight to its
/// target; the others pass through a scratch buffer.
class BlockReader {
 public:
  /// All arguments must outlive the reader. `path` and `tensors` supply the names in errors.
  BlockReader(const io::ReadableFile& file, const std::string& path, uint64_t head_checksum,
              std::span<const format::StoredTensor> tensors);

  /// Asks for `size` bytes from `offset` within the piece. They may not arrive until `flush`. With
  /// a null target they are only verified. Ranges in ascending order are the cheapest.
  void read(const format::StoredPiece& piece, int64_t offset, int64_t size, std::byte* target,
            bool verify = true);
  void flush();

 private:
  struct Block {
    int64_t tensor;
    int64_t offset;  ///< In the file.
    io::MutableBytes bytes;
  };

  struct Copy {
    io::Bytes from;
    std::byte* to;
  };

  /// Verifies the blocks of a range where the system has them, which saves copying them.
  void verify_in_place(const format::StoredPiece& piece, int64_t offset, int64_t size);
  void verify_block(int64_t tensor, int64_t offset, io::Bytes bytes, uint64_t expected) const;
  /// Adds a block to the batch; a null `target` stands for scratch space.
  void add_block(const format::StoredPiece& piece, int64_t number, int64_t size, std::byte* target);

  const io::ReadableFile* file_;
  const std::string* path_;
  uint64_t head_checksum_;
  std::span<const format::StoredTensor> tensors_;

  std::vector<Block> blocks_;
  std::vector<io::MutableBytes> buffers_;  ///< The blocks, joined where they adjoin in memory.
  std::vector<Copy> copies_;
  std::vector<uint64_t> checksums_;
  std::vector<std::byte> scratch_;
  bool verifying_ = true;  ///< For the whole batch.
  int64_t checksums_offset_ = 0;
  int64_t batch_size_ = 0;
  int64_t scratch_used_ = 0;
};

}  // namespace shardkit::store
