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
/// Smaller ranges are cheaper in a batch than mapped or read by themselves.
constexpr int64_t kWorthOwnCallBytes = int64_t{64} << 10;
constexpr int64_t kMappedBytes = int64_t{8} << 20;

}  // namespace

BlockReader::BlockReader(const io::ReadableFile& file, const std::string& path,
                         uint64_t head_checksum, std::span<const format::StoredTensor> tensors)
    : file_(&file), path_(&path), head_checksum_(head_checksum), tensors_(tensors) {}

void BlockReader::read(const format::StoredPiece& piece, int64_t offset, int64_t size,
                       std::byte* target, bool verify) {
  if (verify != verifying_) flush();
  verifying_ = verify;
  if (size >= kWorthOwnCallBytes && target == nullptr) return verify_in_place(piece, offset, size);
  if (size >= kWorthOwnCallBytes && !verify) {
    return file_->read(piece.offset + offset, io::MutableBytes(target, size));
  }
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

void BlockReader::verify_in_place(const format::StoredPiece& piece, int64_t offset, int64_t size) {
  flush();
  const int64_t end = (offset + size + piece.block_size - 1) / piece.block_size;
  for (int64_t first = offset / piece.block_size; first < end; first += std::ssize(checksums_)) {
    poll_interrupt();
    checksums_.resize(std::min(end - first, kMappedBytes / piece.block_size));
    file_->read(piece.checksums_offset + (first * format::kChecksumBytes),
                std::as_writable_bytes(std::span(checksums_)));
    const int64_t begin = first * piece.block_size;
    const int64_t length = std::min(std::ssize(checksums_) * piece.block_size, piece.size - begin);
    file_->inspect(piece.offset + begin, length, [&](io::Bytes bytes) {
      int64_t at = 0;
      for (const uint64_t expected : checksums_) {
        verify_block(piece.id.tensor, piece.offset + begin + at,
                     bytes.subspan(at, std::min(piece.block_size, length - at)), expected);
        at += piece.block_size;
      }
    });
  }
}

void BlockReader::verify_block(int64_t tensor, int64_t offset, io::Bytes bytes,
                               uint64_t expected) const {
  const uint64_t found = format::block_checksum(bytes, offset, head_checksum_);
  if (found == expected) return;
  fail(quote(tensors_[tensor].name), " is damaged in ", quote(*path_), ": the ", bytes.size(),
       " bytes at offset ", offset, " should have the checksum ", to_hex(expected), " but have ",
       to_hex(found), "; use another checkpoint");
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
  // Ctrl-C waits while verified bytes are copied, so that it cannot leave a load half done.
  if (verifying_) poll_interrupt();
  checksums_.resize(verifying_ ? blocks_.size() : 0);
  file_->read(checksums_offset_, std::as_writable_bytes(std::span(checksums_)));
  file_->read_scattered(blocks_.front().offset, buffers_);

  for (size_t i = 0; i < checksums_.size(); ++i) {
    verify_block(blocks_[i].tensor, blocks_[i].offset, blocks_[i].bytes, checksums_[i]);
  }
  for (const Copy& copy : copies_) std::memcpy(copy.to, copy.from.data(), copy.from.size());

  blocks_.clear();
  buffers_.clear();
  copies_.clear();
  batch_size_ = 0;
  scratch_used_ = 0;
}

}  // namespace shardkit::store
