#include "shardkit/store/foreign/data_files.h"

#include <algorithm>

#include "shardkit/base/fail.h"

namespace shardkit::store::foreign {

size_t DataFiles::add(const std::string& path, int64_t min_size) {
  const auto [found, is_new] = numbers_.try_emplace(path, entries_.size());
  if (is_new) entries_.push_back({.path = path});
  Entry& entry = entries_[found->second];
  entry.min_size = std::max(entry.min_size, min_size);
  return found->second;
}

const io::ReadableFile& DataFiles::open(size_t file) {
  Entry& entry = entries_[file];
  const io::ReadableFile& handle = open_.open(entry.path);
  if (handle.size() < entry.min_size) {
    fail(quote(entry.path), " is cut short: expected at least ", entry.min_size,
         " bytes but found ", handle.size());
  }
  if (entry.size && entry.size != handle.size()) {
    fail_inconclusive(quote(entry.path), " was replaced while it was being read; try again");
  }
  entry.size = handle.size();
  return handle;
}

format::ReadRange DataFiles::reader(size_t file, int64_t base) {
  return [this, file, base](uint64_t offset, size_t size) {
    return open(file).read_string(base + static_cast<int64_t>(offset), static_cast<int64_t>(size));
  };
}

}  // namespace shardkit::store::foreign
