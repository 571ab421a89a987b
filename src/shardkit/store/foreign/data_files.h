#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardkit/format/zip.h"
#include "shardkit/store/open_files.h"

namespace shardkit::store::foreign {

/// The files that hold one checkpoint's data, by number. Each is opened when it is first needed,
/// and only so many stay open, since a large job leaves thousands.
class DataFiles {
 public:
  explicit DataFiles(io::FileSystem& files) : open_(files) {}

  /// The number of the file at `path`, which must have at least `min_size` bytes.
  size_t add(const std::string& path, int64_t min_size = 0);

  [[nodiscard]] const std::string& path(size_t file) const { return entries_[file].path; }

  /// Throws if the file is missing, too short, or has changed its size. The reference lasts until
  /// the next call.
  const io::ReadableFile& open(size_t file);

  /// Reads the part of a file that begins at `base`. It must not outlive this object.
  format::ReadRange reader(size_t file, int64_t base);

 private:
  struct Entry {
    std::string path;
    int64_t min_size = 0;
    std::optional<int64_t> size;  ///< When it was first opened.
  };

  OpenFiles open_;
  std::vector<Entry> entries_;
  std::map<std::string, size_t> numbers_;
};

}  // namespace shardkit::store::foreign
