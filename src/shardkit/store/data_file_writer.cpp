#include "shardkit/store/data_file_writer.h"

#include <algorithm>

#include "shardkit/base/fail.h"

namespace shardkit::store {
namespace {

/// Small enough that the kernel finds the bytes still in cache from their hashing.
constexpr size_t kWriteBatchBytes = size_t{512} << 10;

}  // namespace

DataFileWriter::DataFileWriter(io::FileSystem& files, const std::string& path,
                               const format::DataFileHead& head)
    : head_(&head),
      file_(files.create(path)),
      offset_(head.record.head_size),
      pending_{io::as_bytes(head.bytes)} {}

void DataFileWriter::append(io::Bytes bytes) {
  while (!bytes.empty()) {
    const format::StoredPiece& piece = head_->pieces.at(piece_);
    const int64_t end = piece.offset + piece.size;
    const auto size = static_cast<size_t>(std::min(piece.block_size, end - offset_));
    if (size > bytes.size()) fail("a write to a data file ends inside a block");
    const io::Bytes block = bytes.first(size);
    checksums_.push_back(format::block_checksum(block, offset_, head_->record.head_checksum));

    if (!pending_.empty() && std::to_address(pending_.back().end()) == block.data()) {
      pending_.back() = {pending_.back().data(), pending_.back().size() + size};
    } else {
      pending_.push_back(block);
    }
    pending_size_ += size;
    if (pending_size_ >= kWriteBatchBytes) flush();

    bytes = bytes.subspan(size);
    offset_ += static_cast<int64_t>(size);
    if (offset_ == end) ++piece_;
  }
}

void DataFileWriter::flush() {
  if (!pending_.empty()) file_->append_gathered(pending_);
  pending_.clear();
  pending_size_ = 0;
}

void DataFileWriter::finish() {
  if (piece_ != head_->pieces.size()) fail("a data file is finished before its last piece");
  pending_.push_back(std::as_bytes(std::span(checksums_)));
  flush();
  file_->sync_and_close();
}

}  // namespace shardkit::store
