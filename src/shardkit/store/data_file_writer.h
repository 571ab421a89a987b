#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "shardkit/format/data_file.h"
#include "shardkit/io/file_system.h"

namespace shardkit::store {

/// Writes one data file: the head, then the bytes of the head's pieces in order, then their
/// checksums. It copies nothing, and gathers small pieces into writes of one huge page.
class DataFileWriter {
 public:
  /// `head` must outlive the writer.
  DataFileWriter(io::FileSystem& files, const std::string& path, const format::DataFileHead& head);

  /// Takes the next bytes, which must end with a block of one piece, and stay as they are until the
  /// next `flush` or `finish`.
  void append(io::Bytes bytes);
  void flush();

  /// Returns once the file's contents are durable.
  void finish();

 private:
  void write(io::Bytes bytes);
  void queue(io::Bytes bytes);

  const format::DataFileHead* head_;
  std::unique_ptr<io::WritableFile> file_;
  size_t piece_ = 0;
  int64_t offset_;
  std::vector<io::Bytes> pending_;
  std::vector<uint64_t> checksums_;
  uint32_t piece_crc_ = 0;
  std::deque<std::string> envelope_ends_;
};

}  // namespace shardkit::store
