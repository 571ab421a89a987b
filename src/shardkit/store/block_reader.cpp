#include "shardkit/store/block_reader.h"

#include <algorithm>
#include <cstring>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"
#include "shardkit/base/interrupt.h"

namespace shardkit::store {
namespace {

/// Half of a small second-level cache.
constexpr int64_t kReadBatchBytes = int64_t{256} << 10;
static_assert(kReadBatchBytes >= format::kMaxBlockBytes);

}  // namespace

BlockReader::BlockReader(const io::ReadableFile& file, const std::string& path,
                         uint64_t head_checksum, std::span<const format::StoredTensor> tensors)
    : file_(&file), path_(&path), head_checksum_(head_checksum), tensors_(tensors) {}

void BlockReader::read(const format::StoredPiece& piece, int64_t offset, int64_t size,
                       std::byte* target) {
  const int64_t end = offset + size;
  for (int64_t number = offset / piece.block_size; number * piece.block_size < end; ++number) {
    const int64_t block_begin = number * piece.block_size;
    const int64_t block_size = std::min(piece.block_size, piece.size - block_begin);
    const int64_t from = std::max(offset, block_begin);
    const int64_t wanted = std::min(end, block_begin + block_size) - from;
    std::byte* to = target == nullptr ? nullptr : target + (from - offset);
    if (wanted == block_size) {
      add_block(piece, number, block_size, to);
      continue;
    }
    if (blocks_.empty() || blocks_.back().offset != piece.offset + block_begin) {
      add_block(piece, number, block_size, nullptr);
    }
    if (to != nullptr) {
      copies_.push_back({blocks_.back().bytes.subspan(from - block_begin, wanted), to});
    }
  }
}

void BlockReader::add_block(const format::StoredPiece& piece, int64_t number, int64_t size,
                            std::byte* target) {
  const int64_t offset = piece.offset + (number * piece.block_size);
  if (!blocks_.empty() &&
      (offset != blocks_.front().offset + batch_size_ || batch_size_ + size > kReadBatchBytes)) {
    flush();
  }
  if (blocks_.empty()) {
    checksums_offset_ = piece.checksums_offset + (number * format::kChecksumBytes);
  }
  if (target == nullptr) {
    scratch_.resize(std::min(kReadBatchBytes, file_->size()));
    target = scratch_.data() + scratch_used_;
    scratch_used_ += size;
  }
  const io::MutableBytes bytes(target, size);
  blocks_.push_back({piece.id.tensor, offset, bytes});
  batch_size_ += size;
  if (!buffers_.empty() && std::to_address(buffers_.back().end()) == target) {
    buffers_.back() = {buffers_.back().data(), buffers_.back().size() + bytes.size()};
  } else {
    buffers_.push_back(bytes);
  }
}

void BlockReader::flush() {
  if (blocks_.empty()) return;
  poll_interrupt();
  checksums_.resize(blocks_.size());
  file_->read(checksums_offset_, std::as_writable_bytes(std::span(checksums_)));
  file_->read_scattered(blocks_.front().offset, buffers_);
  bytes_read_ += batch_size_ + (std::ssize(blocks_) * format::kChecksumBytes);

  for (size_t i = 0; i < blocks_.size(); ++i) {
    const Block& block = blocks_[i];
    const uint64_t found = format::block_checksum(block.bytes, block.offset, head_checksum_);
    if (found != checksums_[i]) {
      fail(quote(tensors_[block.tensor].name), " is damaged in ", quote(*path_), ": the ",
           block.bytes.size(), " bytes at offset ", block.offset, " should have the checksum ",
           to_hex(checksums_[i]), " but have ", to_hex(found), "; use another checkpoint");
    }
  }
  for (const Copy& copy : copies_) std::memcpy(copy.to, copy.from.data(), copy.from.size());

  blocks_.clear();
  buffers_.clear();
  copies_.clear();
  batch_size_ = 0;
  scratch_used_ = 0;
}

}  // namespace shardkit::store
