#include "shardkit/store/open_files.h"

#include <sys/resource.h>

#include <algorithm>

#include "shardkit/base/fail.h"

namespace shardkit::store {
namespace {

bool is_git_lfs_pointer(const io::ReadableFile& file) {
  // Git LFS's specification fixes the first line, and keeps a pointer below this size.
  constexpr std::string_view kFirstLine = "version https://git-lfs.github.com/spec/";
  constexpr int64_t kMaxPointerBytes = 1024;
  return file.size() < kMaxPointerBytes && file.size() > std::ssize(kFirstLine) &&
         file.read_string(0, std::ssize(kFirstLine)) == kFirstLine;
}

/// Most descriptors are left for sockets, the program's own files and other sources.
size_t share_of_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 16, 1, 64);
}

}  // namespace

std::unique_ptr<io::ReadableFile> open_stored_file(io::FileSystem& files, const std::string& path) {
  std::unique_ptr<io::ReadableFile> file = files.open(path);
  if (is_git_lfs_pointer(*file)) {
    fail_inconclusive(quote(path), " is a Git LFS pointer, not the file that it stands for; ",
                      "fetch that with `git lfs pull`");
  }
  return file;
}

std::string read_stored_file(io::FileSystem& files, const std::string& path, int64_t max_bytes) {
  open_stored_file(files, path);
  return io::read_file(files, path, max_bytes);
}

OpenFiles::OpenFiles(io::FileSystem& files) : files_(&files), capacity_(share_of_descriptors()) {}

const io::ReadableFile* OpenFiles::find(const std::string& path) {
  const auto found = std::ranges::find(open_, path, &decltype(open_)::value_type::first);
  if (found == open_.end()) return nullptr;
  open_.splice(open_.begin(), open_, found);
  return found->second.get();
}

const io::ReadableFile& OpenFiles::open(const std::string& path) {
  if (const io::ReadableFile* file = find(path)) return *file;
  if (open_.size() == capacity_) open_.pop_back();
  return *open_.emplace_front(path, open_stored_file(*files_, path)).second;
}

}  // namespace shardkit::store
