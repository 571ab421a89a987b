#include "shardkit/store/data_file_writer.h"

#include <algorithm>
#include <utility>

#include "shardkit/base/fail.h"

namespace shardkit::store {

DataFileWriter::DataFileWriter(io::FileSystem& files, const std::string& path,
                               const format::DataFileHead& head)
    : head_(&head),
      file_(files.create(path)),
      offset_(head.record.head_size),
      pending_{io::as_bytes(head.bytes)} {
  file_->expect_size(head.record.size);
}

void DataFileWriter::append(io::Bytes bytes) {
  while (!bytes.empty()) {
    const format::StoredPiece& piece = head_->pieces.at(piece_);
    const format::TensorEnvelope* envelope =
        head_->envelopes.empty() ? nullptr : head_->envelopes[piece_].get();
    if (envelope != nullptr && offset_ < piece.offset) write(io::as_bytes(envelope->before()));

    const int64_t end = piece.offset + piece.size;
    const auto size = static_cast<size_t>(std::min(piece.block_size, end - offset_));
    if (size > bytes.size()) fail("a write to a data file ends inside a block");
    const io::Bytes block = bytes.first(size);
    checksums_.push_back(format::block_checksum(block, offset_, head_->record.head_checksum));
    if (envelope != nullptr)
      piece_crc_ = format::zip_crc({reinterpret_cast<const char*>(block.data()), size}, piece_crc_);
    write(block);
    bytes = bytes.subspan(size);
    if (offset_ < end) continue;

    ++piece_;
    if (envelope == nullptr) continue;
    write(io::as_bytes(envelope_ends_.emplace_back(envelope->after(std::exchange(piece_crc_, 0)))));
  }
}

/// For no more than a huge page.
void DataFileWriter::write(io::Bytes bytes) {
  const auto room = static_cast<size_t>(io::kHugePageBytes - (offset_ % io::kHugePageBytes));
  queue(bytes.first(std::min(bytes.size(), room)));
  if (bytes.size() >= room) {
    flush();
    queue(bytes.subspan(room));
  }
  offset_ += std::ssize(bytes);
}

void DataFileWriter::queue(io::Bytes bytes) {
  if (!pending_.empty() && std::to_address(pending_.back().end()) == bytes.data()) {
    pending_.back() = {pending_.back().data(), pending_.back().size() + bytes.size()};
  } else if (!bytes.empty()) {
    pending_.push_back(bytes);
  }
}

void DataFileWriter::flush() {
  if (!pending_.empty()) file_->append_gathered(pending_);
  pending_.clear();
}

void DataFileWriter::finish() {
  if (piece_ != head_->pieces.size()) fail("a data file is finished before its last piece");
  pending_.push_back(std::as_bytes(std::span(checksums_)));
  flush();
  file_->sync_and_close();
}

}  // namespace shardkit::store
