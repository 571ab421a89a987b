#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <utility>

#include "shardkit/io/file_system.h"

namespace shardkit::store {

/// Opens one of a checkpoint's files for reading. Throws if a Git LFS pointer stands in its place.
std::unique_ptr<io::ReadableFile> open_stored_file(io::FileSystem& files, const std::string& path);

/// `io::read_file`, with the same check.
std::string read_stored_file(io::FileSystem& files, const std::string& path, int64_t max_bytes);

/// The files that a source has used most recently. They stay open, so that a save that replaces the
/// checkpoint does not cut a load short; but a checkpoint may have more files than a process has
/// descriptors.
class OpenFiles {
 public:
  explicit OpenFiles(io::FileSystem& files);

  /// Null unless the file is open. What either call returns lasts until the next `open`.
  const io::ReadableFile* find(const std::string& path);
  const io::ReadableFile& open(const std::string& path);

 private:
  io::FileSystem* files_;
  size_t capacity_;
  /// The most recently used comes first.
  std::list<std::pair<std::string, std::unique_ptr<io::ReadableFile>>> open_;
};

}  // namespace shardkit::store
